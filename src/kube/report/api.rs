//! The four calls that the runner's role allows, and what to do when they fail.

use std::sync::OnceLock;
use std::time::Duration;

use hyper::StatusCode;
use kube::Client;
use kube::api::{GetParams, Patch, PatchParams, PostParams};
use kube::client::Body;
use kube::core::{Request, Status};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep, timeout};

use super::hold::Hold;
use super::patch::Vm;
use crate::kube::client::{CALL_TIMEOUT, connect, root_cause};

pub const API_VERSION: &str = "vmoperator.jdrupes.org/v1";
const FIELD_MANAGER: &str = "vmrunner";
/// The manager changes `spec.vm.state` under this name too, so the field keeps one owner.
const STATE_MANAGER: &str = "kubernetes-java-kubectl-apply";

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
        Self::Unavailable(root_cause(&error))
    }
}

impl Error {
    fn of_reply(code: StatusCode, body: &[u8]) -> Self {
        // A proxy's reply is no `Status`, and neither is the server's own when it is overloaded.
        let status = serde_json::from_slice::<Status>(body).ok();
        let message = status.map(|it| it.message).filter(|it| !it.is_empty());
        let message = message.unwrap_or_else(|| code.to_string());
        match code.as_u16() {
            409 => Self::Conflict,
            400 | 413 | 422 => Self::Invalid(message),
            401 | 403 | 404 => Self::Refused(message),
            _ => Self::Unavailable(message),
        }
    }
}

impl From<kube::core::request::Error> for Error {
    fn from(error: kube::core::request::Error) -> Self {
        Self::Invalid(error.to_string())
    }
}

pub struct Api {
    pub namespace: String,
    pub name: String,
    client: OnceCell<Client>,
    uid: OnceLock<String>,
    vm_hold: Hold,
    /// Apart, as a cluster may limit events alone, and passwords must not wait for that.
    event_hold: Hold,
}

impl Api {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
            client: OnceCell::new(),
            uid: OnceLock::new(),
            vm_hold: Hold::default(),
            event_hold: Hold::default(),
        }
    }

    /// Returns when the server takes calls about the VM again.
    pub async fn ready(&self) {
        self.vm_hold.wait().await;
    }

    /// Shortens the pauses that the server has asked for so far.
    pub fn resume_by(&self, latest: Instant) {
        self.vm_hold.end_by(latest);
        self.event_hold.end_by(latest);
    }

    pub async fn read_vm(&self) -> Result<Vm, Error> {
        let request = self.vms().get(&self.name, &GetParams::default())?;
        let vm: Vm = self.call(request, &self.vm_hold).await?;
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
        self.call::<IgnoredAny>(request, &self.vm_hold)
            .await
            .map(drop)
    }

    pub async fn stop_vm(&self) -> Result<(), Error> {
        let patch = Patch::Merge(json!({"spec": {"vm": {"state": "Stopped"}}}));
        let request = self
            .vms()
            .patch(&self.name, &managed_by(STATE_MANAGER), &patch)?;
        self.call::<IgnoredAny>(request, &self.vm_hold)
            .await
            .map(drop)
    }

    pub async fn post_event(&self, event: &Value) -> Result<(), Error> {
        let events = self.collection("events.k8s.io/v1", "events");
        let request = events.create(&PostParams::default(), event.to_string().into())?;
        self.call::<IgnoredAny>(request, &self.event_hold)
            .await
            .map(drop)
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
        hold: &Hold,
    ) -> Result<T, Error> {
        hold.wait().await;
        let client = self.client.get_or_try_init(connect).await;
        let client = client.map_err(Error::Refused)?;
        let late = |_| Error::Unavailable(format!("no answer within {} s", CALL_TIMEOUT.as_secs()));
        // `Client::request` would drop the headers of a refusal.
        let exchange = async {
            let response = client.send(request.map(Body::from)).await?;
            hold.note(&response);
            let code = response.status();
            let body = response.into_body().collect_bytes().await?;
            if !code.is_success() {
                return Err(Error::of_reply(code, &body));
            }
            serde_json::from_slice(&body).map_err(|error| Error::Unavailable(error.to_string()))
        };
        timeout(CALL_TIMEOUT, exchange).await.map_err(late)?
    }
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

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::{Arc, Mutex};

    use super::*;

    /// Refuses the first request whose path has `busy`. Notes the second of each request.
    fn server(busy: &'static str, retry_after: &'static str) -> (Api, Arc<Mutex<Vec<u64>>>) {
        let (start, seconds) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
        let (noted, mut has_refused) = (seconds.clone(), false);
        let service = tower::service_fn(move |request: hyper::Request<Body>| {
            noted.lock().unwrap().push(start.elapsed().as_secs());
            let mut response = hyper::Response::builder();
            if request.uri().path().contains(busy) && !std::mem::replace(&mut has_refused, true) {
                response = response.status(429).header("Retry-After", retry_after);
            }
            let response = response.body(Body::from(b"{}".to_vec())).unwrap();
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let api = Api {
            client: Client::new(service, "pods").into(),
            ..Api::new("pods", "desk")
        };
        (api, seconds)
    }

    #[tokio::test(start_paused = true)]
    async fn a_busy_server_gets_the_pause_that_it_asks_for() {
        let (api, seconds) = server("/vms/", "7");
        let error = api.read_vm().await.unwrap_err();
        assert_eq!(error.to_string(), "429 Too Many Requests");
        api.stop_vm().await.unwrap();
        api.read_vm().await.unwrap();
        assert_eq!(*seconds.lock().unwrap(), [0, 7, 7]);
    }

    #[tokio::test(start_paused = true)]
    async fn limited_events_do_not_hold_the_status_up() {
        let (api, seconds) = server("/events", "7");
        api.post_event(&json!({})).await.unwrap_err();
        api.read_vm().await.unwrap();
        api.post_event(&json!({})).await.unwrap();
        assert_eq!(*seconds.lock().unwrap(), [0, 0, 7]);
    }

    #[tokio::test(start_paused = true)]
    async fn the_end_of_the_run_shortens_a_pause() {
        let (api, seconds) = server("/vms/", "50");
        api.read_vm().await.unwrap_err();
        api.resume_by(Instant::now() + Duration::from_secs(2));
        api.stop_vm().await.unwrap();
        assert_eq!(*seconds.lock().unwrap(), [0, 2]);
    }
}
