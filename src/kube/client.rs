//! The way to the API server.

use std::error::Error as StdError;
use std::time::Duration;

use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use kube::client::{Body, ConfigExt};
use kube::config::KubeConfigOptions;
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

pub const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Never `~/.kube/config`: a config that names a namespace must not reach a cluster by accident.
pub async fn connect() -> Result<Client, String> {
    let config = if std::env::var_os("KUBECONFIG").is_some_and(|path| !path.is_empty()) {
        Config::from_kubeconfig(&KubeConfigOptions::default())
            .await
            .map_err(|error| format!("KUBECONFIG cannot be used: {error}"))?
    } else {
        Config::incluster().map_err(|error| {
            format!("there is no service account ({error}); outside a pod, set KUBECONFIG")
        })?
    };
    if config.proxy_url.is_some() {
        let why = "KUBECONFIG or HTTPS_PROXY names a proxy, which the runner cannot use";
        return Err(why.into());
    }
    direct_client(config).map_err(|error| error.to_string())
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

pub fn root_cause(error: &dyn StdError) -> String {
    error.source().map_or_else(|| error.to_string(), root_cause)
}

/// Why a call has brought nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setback {
    /// It may pass by itself.
    NotYet(String),
    Lasting(String),
}

impl Setback {
    pub fn text(self) -> String {
        let (Self::NotYet(text) | Self::Lasting(text)) = self;
        text
    }
}

/// `task` is what the call is to do, such as `read the pod`.
pub async fn call<T>(
    task: &str,
    call: impl Future<Output = kube::Result<T>>,
) -> Result<T, Setback> {
    let text = |why: &str| format!("cannot {task}: {why}");
    match tokio::time::timeout(CALL_TIMEOUT, call).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(status))) if matches!(status.code, 401 | 403) => {
            let remedy = "`vmrunner manifest` prints the roles that the runner needs";
            Err(Setback::Lasting(format!(
                "{}; {remedy}",
                text(&status.message)
            )))
        }
        Ok(Err(kube::Error::Api(status))) => Err(Setback::NotYet(text(&status.message))),
        Ok(Err(error)) => Err(Setback::NotYet(text(&root_cause(&error)))),
        Err(_) => Err(Setback::NotYet(text("the API server gives no answer"))),
    }
}
