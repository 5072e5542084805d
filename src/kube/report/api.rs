//! The four calls that the runner's role allows, and what to do when they fail.

use std::error::Error as StdError;
use std::sync::OnceLock;
use std::time::Duration;

use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use kube::api::{GetParams, Patch, PatchParams, PostParams};
use kube::client::{Body, ConfigExt};
use kube::config::KubeConfigOptions;
use kube::core::Request;
use kube::{Client, Config};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};
use tower::{BoxError, ServiceBuilder};

use super::patch::Vm;

pub const API_VERSION: &str = "vmoperator.jdrupes.org/v1";
const FIELD_MANAGER: &str = "vmrunner";
/// The manager changes `spec.vm.state` under this name too, so the field keeps one owner.
const STATE_MANAGER: &str = "kubernetes-java-kubectl-apply";
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Someone else wrote first, or an event exists already.
    #[error("the object has changed")]
    Conflict,
    /// The server will never take this request.
    #[error("{0}")]
    Invalid(String),
    /// It takes a person to mend this: no credentials, no right, no such object.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        let kube::Error::Api(status) = error else {
            return Self::Unavailable(root_cause(&error));
        };
        match status.code {
            409 => Self::Conflict,
            400 | 413 | 422 => Self::Invalid(status.message),
            401 | 403 | 404 => Self::Refused(status.message),
            _ => Self::Unavailable(status.message),
        }
    }
}

impl From<kube::core::request::Error> for Error {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

fn root_cause(error: &dyn StdError) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

pub struct Api {
    pub namespace: String,
    pub name: String,
    client: OnceCell<Client>,
    uid: OnceLock<String>,
}

impl Api {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
            client: OnceCell::new(),
            uid: OnceLock::new(),
        }
    }

    pub async fn read_vm(&self) -> Result<Vm, Error> {
        let request = self.vms().get(&self.name, &GetParams::default())?;
        let vm: Vm = self.call(request).await?;
        self.uid.get_or_init(|| vm.metadata.uid.clone());
        Ok(vm)
    }

    pub async fn uid(&self) -> Result<String, Error> {
        match self.uid.get() {
            Some(uid) => Ok(uid.clone()),
            None => Ok(self.read_vm().await?.metadata.uid),
        }
    }

    pub async fn patch_status(&self, operations: Vec<Value>) -> Result<(), Error> {
        let patch = serde_json::from_value(operations.into());
        let patch = Patch::<()>::Json(patch.map_err(|error| Error::Invalid(error.to_string()))?);
        let (vms, manager) = (self.vms(), managed_by(FIELD_MANAGER));
        let request = vms.patch_subresource("status", &self.name, &manager, &patch)?;
        self.call::<IgnoredAny>(request).await.map(drop)
    }

    pub async fn stop_vm(&self) -> Result<(), Error> {
        let patch = Patch::Merge(json!({"spec": {"vm": {"state": "Stopped"}}}));
        let request = self
            .vms()
            .patch(&self.name, &managed_by(STATE_MANAGER), &patch)?;
        self.call::<IgnoredAny>(request).await.map(drop)
    }

    pub async fn post_event(&self, event: &Value) -> Result<(), Error> {
        let events = self.collection("events.k8s.io/v1", "events");
        let request = events.create(&PostParams::default(), event.to_string().into())?;
        self.call::<IgnoredAny>(request).await.map(drop)
    }

    fn vms(&self) -> Request {
        self.collection(API_VERSION, "vms")
    }

    fn collection(&self, version: &str, plural: &str) -> Request {
        let namespace = &self.namespace;
        Request::new(format!("/apis/{version}/namespaces/{namespace}/{plural}"))
    }

    async fn call<T: DeserializeOwned>(
        &self,
        request: hyper::Request<Vec<u8>>,
    ) -> Result<T, Error> {
        let client = self.client.get_or_try_init(connect).await?;
        let late = |_| Error::Unavailable(format!("no answer within {} s", CALL_TIMEOUT.as_secs()));
        let reply = timeout(CALL_TIMEOUT, client.request(request)).await;
        Ok(reply.map_err(late)??)
    }
}

/// Never `~/.kube/config`: a config that names a namespace must not reach a cluster by accident.
async fn connect() -> Result<Client, Error> {
    let config = if std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty()) {
        Config::from_kubeconfig(&KubeConfigOptions::default())
            .await
            .map_err(|error| Error::Refused(format!("KUBECONFIG cannot be used: {error}")))?
    } else {
        Config::incluster().map_err(|error| {
            Error::Refused(format!(
                "there is no service account ({error}); outside a pod, set KUBECONFIG"
            ))
        })?
    };
    if config.proxy_url.is_some() {
        let why = "KUBECONFIG or HTTPS_PROXY names a proxy, which the runner cannot use";
        return Err(Error::Refused(why.into()));
    }
    direct_client(config).map_err(|error| Error::Refused(error.to_string()))
}

/// kube's own client leaves Nagle's algorithm on, which holds the first request after a TLS
/// handshake back for 40 ms. Passwords are rare, so most of them meet a new connection.
fn direct_client(config: Config) -> Result<Client, kube::Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    let tls = config.rustls_https_connector_with_connector(tcp)?;
    let http = legacy::Client::builder(TokioExecutor::new()).build::<_, Body>(tls);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

fn managed_by(manager: &str) -> PatchParams {
    PatchParams {
        field_manager: Some(manager.into()),
        ..PatchParams::default()
    }
}

/// Spaces the retries of one job, and logs an outage once rather than for each of them.
pub struct Retry {
    job: &'static str,
    failures: u32,
    logged: bool,
}

impl Retry {
    pub fn new(job: &'static str) -> Self {
        Self {
            job,
            failures: 0,
            logged: false,
        }
    }

    pub fn succeeded(&mut self) {
        if self.logged {
            tracing::info!("can {} again", self.job);
        }
        *self = Self::new(self.job);
    }

    /// Returns how long to wait.
    pub fn failed(&mut self, error: &Error) -> Duration {
        if !self.logged && !matches!(error, Error::Conflict) {
            tracing::warn!("cannot {}: {error}", self.job);
            self.logged = true;
        }
        let (first, longest) = match error {
            Error::Conflict => (Duration::from_millis(1), Duration::from_secs(10)),
            Error::Unavailable(_) => (Duration::from_millis(100), Duration::from_secs(10)),
            Error::Invalid(_) | Error::Refused(_) => {
                (Duration::from_millis(100), Duration::from_secs(120))
            }
        };
        let delay = first.saturating_mul(2_u32.saturating_pow(self.failures));
        self.failures = self.failures.saturating_add(1);
        delay.min(longest)
    }

    /// For the last writes, where only what may pass by itself is worth a wait.
    pub async fn worth_another_try(&mut self, result: Result<(), Error>) -> bool {
        let Err(error) = result else { return false };
        let delay = self.failed(&error).min(Duration::from_millis(500));
        let passing = matches!(error, Error::Conflict | Error::Unavailable(_));
        if passing {
            sleep(delay).await;
        }
        passing
    }
}
