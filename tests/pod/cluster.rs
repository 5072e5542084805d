//! The Kubernetes node from `scripts/cluster`. Tests that run at the same time share one, and take
//! turns on it. The test's thread joins its network.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError, Weak};
use std::thread;

use nix::sched::{CloneFlags, setns};
use tempfile::TempDir;

use crate::support::skip::{self, Lack};
use crate::support::{Finished, Host, Process, Value, fixtures, json, run, wait_for};

pub const NODE: &str = "10.99.0.1";
/// In the test's folder, a link to the node's. Loop devices on files in there go with the node.
pub const STATE: &str = "cluster";

/// Takes away what a test may have made. It fails if a pod is left.
const CLEAN_UP: &str = r#"
    kubectl delete statefulsets,deployments,replicasets --all
    kubectl delete services --field-selector metadata.name!=kubernetes
    kubectl delete pods --all --grace-period=1
    kubectl delete persistentvolumeclaims,persistentvolumes,secrets,events --all
    kubectl delete configmaps --field-selector metadata.name!=kube-root-ca.crt
    kubectl delete vms --all
    kubectl delete resourceclaims,resourceclaimtemplates,resourceslices,deviceclasses --all --wait=false
    kubectl delete priorityclass vms
    kubectl label namespace default pod-security.kubernetes.io/enforce-
    kubectl taint node node vms-

    ip link delete br0; ip link delete br-late
    rm -f "$VMRUNNER_TEST_CLUSTER"/*.raw
    pods=$(kubectl get pods --output name) && [ -z "$pods" ]"#;

static SHARED: Mutex<Weak<Node>> = Mutex::new(Weak::new());
static TURN: Mutex<()> = Mutex::new(());

struct Node {
    holder: Child,
    folder: TempDir,
    image: Once,
}

impl Node {
    fn shared() -> Arc<Self> {
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let node = shared.upgrade().unwrap_or_else(|| Arc::new(Self::up()));
        *shared = Arc::downgrade(&node);
        node
    }

    fn up() -> Self {
        let folder = TempDir::with_prefix("vmrunner-test-").unwrap();
        let mut hold = script(folder.path(), &["hold"]);
        let holder = hold.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut node = Self {
            holder: holder.unwrap(),
            folder,
            image: Once::new(),
        };
        let output = BufReader::new(node.holder.stdout.take().unwrap());
        let ready = output.lines().any(|line| line.unwrap() == "ready");
        assert!(ready, "the cluster did not come up");
        node
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // This closes its input first, at which the script takes the cluster down.
        let _ = self.holder.wait();
    }
}

pub struct Cluster {
    pub host: Host,
    node: Arc<Node>,
    _turn: MutexGuard<'static, ()>,
}

impl Cluster {
    pub fn up() -> Result<Self, Lack> {
        skip::program("containerd")?;
        fixtures::fixture("kubernetes/bin/kubelet", "scripts/cluster install")?;
        let is_root = nix::unistd::geteuid().is_root();
        is_root.then_some(()).ok_or("needs root")?;
        let node = Node::shared();
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let host = Host::new()?;
        symlink(node.folder.path().join(STATE), host.path(STATE)).unwrap();
        let pid = fs::read_to_string(host.path(&format!("{STATE}/pid"))).unwrap();
        let network = File::open(format!("/proc/{}/ns/net", pid.trim())).unwrap();
        setns(network, CloneFlags::CLONE_NEWNET).unwrap();
        Ok(Self { host, node, _turn })
    }

    pub fn with_image() -> Result<Self, Lack> {
        let image = crate::podman::image()?;
        let cluster = Self::up()?;
        cluster
            .node
            .image
            .call_once(|| drop(cluster.script(&["load", &image])));
        Ok(cluster)
    }

    #[track_caller]
    pub fn script(&self, args: &[&str]) -> String {
        Finished::of(&mut script(self.node.folder.path(), args)).success()
    }

    pub fn kubectl_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(fixtures::fixture("kubernetes/bin/kubectl", "").unwrap());
        command
            .env("KUBECONFIG", self.host.path(&format!("{STATE}/kubeconfig")))
            .env("KUBECACHEDIR", self.host.path(&format!("{STATE}/cache")))
            .args(args);
        command
    }

    #[track_caller]
    pub fn kubectl(&self, args: &[&str]) -> String {
        Finished::of(&mut self.kubectl_command(args)).success()
    }

    /// Returns the file that was applied.
    #[track_caller]
    pub fn apply(&self, objects: impl ToString) -> String {
        self.host.write("objects.yaml", objects.to_string());
        let file = self.host.path("objects.yaml");
        self.kubectl(&["apply", "-f", &file]);
        file
    }

    #[track_caller]
    pub fn get(&self, object: &str) -> Value {
        self.wait_that(object, |_| true)
    }

    /// Waits for the object to exist and satisfy `holds`.
    #[track_caller]
    pub fn wait_that(&self, object: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_for(&format!("a change of {object}"), || {
            let reply = Finished::of(&mut self.kubectl_command(&["get", object, "-ojson"]));
            match serde_json::from_str(&reply.stdout) {
                Ok(value) if holds(&value) => Ok(value),
                _ => Err(reply.stdout + &reply.stderr),
            }
        })
    }

    /// A volume for the claim of this name: a folder that anyone may write, as provisioners
    /// make them, or else a block device.
    pub fn provide(&self, claim: &str, device: Option<&str>) {
        let folder = self.host.path(claim);
        run(&["install", "-d", "-m777", &folder]);
        let on_node = json!({"key": "kubernetes.io/hostname", "operator": "Exists"});
        self.apply(json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": claim},
            "spec": {
                "capacity": {"storage": "100Gi"},
                "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
                "claimRef": {"namespace": "default", "name": claim},
                "volumeMode": if device.is_some() { "Block" } else { "Filesystem" },
                "local": {"path": device.unwrap_or(&folder)},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [on_node]}]}},
            },
        }));
    }

    /// A block device on a file in [`STATE`].
    pub fn loop_device(&self, file: &str) -> String {
        self.script(&["exec", "losetup", "--find", "--show", &self.host.path(file)])
    }

    /// The guest's shell, once the pod's runner answers and the guest has booted.
    #[track_caller]
    pub fn console(&self, pod: &str) -> Process {
        let wait = [
            "exec",
            pod,
            "--",
            "vmrunner",
            "wait",
            "booted",
            "--timeout=20",
        ];
        wait_for("the guest to boot", || {
            let reply = Finished::of(&mut self.kubectl_command(&wait));
            (reply.code == 0).then_some(()).ok_or(reply.stderr)
        });
        let attach = ["exec", "-i", pod, "--", "vmrunner", "console"];
        Process::spawn(&mut self.kubectl_command(&attach))
    }
}

fn script(folder: &Path, args: &[&str]) -> Command {
    let mut command = Command::new(format!("{}/scripts/cluster", fixtures::PROJECT));
    command
        .env("VMRUNNER_TEST_CLUSTER", folder.join(STATE))
        .args(args);
    command
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.script(&["exec", "sh", "-c", CLEAN_UP]);
            return;
        }
        let logs =
            "kubectl --request-timeout=5s get pods,pvc,events; tail -n60 /var/log/pods/*/*/*";
        for text in [logs, CLEAN_UP] {
            let mut command = script(
                self.node.folder.path(),
                &["exec", "timeout", "60", "sh", "-c", text],
            );
            if let Ok(output) = command.output() {
                eprintln!("==== cluster\n{}", String::from_utf8_lossy(&output.stdout));
            }
        }
    }
}
