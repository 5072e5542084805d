//! `/healthz`, `/readyz` and `/metrics`. Nothing here changes the VM.

mod metrics;

use std::time::Duration;

use hyper::header::{ALLOW, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode, http};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::api::{Handle, Refusal};
use crate::sys::crowd::{Probes, Room};

/// Those that have yet to send their request, or to take the answer.
const MOST_IDLE: usize = 128;
const MOST_SCRAPES: usize = 32;
/// For a whole connection, which carries one request.
const TIMEOUT: Duration = Duration::from_secs(15);

pub struct Server {
    vm: Handle,
    idle: Room,
    probes: Probes,
    scrapes: Semaphore,
}

impl Server {
    pub fn new(vm: Handle) -> Self {
        Self {
            vm,
            idle: Room::new(MOST_IDLE),
            probes: Probes::default(),
            scrapes: Semaphore::new(MOST_SCRAPES),
        }
    }

    pub async fn converse(&self, client: TcpStream) {
        let place = &self.idle.enter();
        let service = service_fn(|request| async move {
            let response = self.respond(request.method(), request.uri().path());
            place.step_out_for(response).await
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(16 << 10)
            .serve_connection(TokioIo::new(client), service);
        let _ = tokio::time::timeout(TIMEOUT, place.keep_for(connection)).await;
    }

    async fn respond(&self, method: &Method, path: &str) -> http::Result<Response<String>> {
        let vm = &self.vm;
        let verdict = |result: Result<(), Refusal>| match result {
            Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
            Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
        };
        let (code, body) = match path {
            _ if ![Method::GET, Method::HEAD].contains(method) => {
                (StatusCode::METHOD_NOT_ALLOWED, "read-only\n".into())
            }
            "/healthz" => verdict(self.probes.live(vm).await),
            "/readyz" => verdict(self.probes.ready(vm).await),
            "/metrics" => match self.scrapes.try_acquire() {
                Ok(_turn) => (StatusCode::OK, metrics::collect(vm).await),
                Err(_) => (
                    StatusCode::SERVICE_UNAVAILABLE,
                    "too many scrapes at once\n".into(),
                ),
            },
            _ => (
                StatusCode::NOT_FOUND,
                "try /healthz, /readyz or /metrics\n".into(),
            ),
        };
        Response::builder()
            .status(code)
            .header(ALLOW, "GET, HEAD")
            .header(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")
            .body(body)
    }
}
