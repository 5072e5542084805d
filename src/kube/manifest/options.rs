//! What a cluster needs to be told, and a spec does not say.

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Options {
    /// The runner's image, in place of the spec's `image`
    #[arg(long, value_name = "IMAGE")]
    pub image: Option<String>,
    /// The namespace, in place of the spec's `metadata.namespace`
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// The storage class of the claims [default: the cluster's]
    #[arg(long, value_name = "CLASS")]
    pub storage_class: Option<String>,
    /// Get /dev/kvm from this resource of a device plugin, not from a privileged pod
    #[arg(long, value_name = "RESOURCE")]
    pub kvm_resource: Option<String>,
    /// The same for /dev/net/tun, which a bridge needs
    #[arg(long, value_name = "RESOURCE")]
    pub tun_resource: Option<String>,
    /// Run the pod as this user, within the `restricted` Pod Security level
    #[arg(long, value_name = "UID", value_parser = clap::value_parser!(i32).range(1..))]
    pub run_as: Option<i32>,
    /// The nodes' seccomp profile that allows the sandboxes of passt and virtiofsd
    #[arg(long, value_name = "FILE", value_parser = in_kubelets_folder)]
    pub seccomp_profile: Option<String>,
    /// The same for AppArmor, on nodes that have it
    #[arg(long, value_name = "NAME")]
    pub apparmor_profile: Option<String>,
    /// Print a Deployment, in which a new pod takes the running guest over from the old one
    #[arg(long)]
    pub live_migration: bool,
    /// Print the claims of that Deployment, and nothing else
    #[arg(long, requires = "live_migration")]
    pub claims: bool,
}

fn in_kubelets_folder(text: &str) -> Result<String, &'static str> {
    let is_inside = text.split('/').all(|part| !["", ".."].contains(&part));
    let problem = "expected a path below the kubelet's seccomp folder, such as vmrunner.json";
    is_inside.then(|| text.to_owned()).ok_or(problem)
}
