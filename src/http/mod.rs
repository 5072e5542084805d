//! `/healthz`, `/readyz` and `/metrics`. Nothing here changes the VM.

mod metrics;

use std::time::Duration;

use hyper::header::{ALLOW, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode, http};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use crate::api::{Handle, Refusal};

pub const MOST_CLIENTS: usize = 64;
/// For a whole connection, which carries one request.
const TIMEOUT: Duration = Duration::from_secs(15);

pub async fn converse(client: TcpStream, vm: Handle) {
    let vm = &vm;
    let service =
        service_fn(
            |request| async move { respond(request.method(), request.uri().path(), vm).await },
        );
    let connection = http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(16 << 10)
        .serve_connection(TokioIo::new(client), service);
    let _ = tokio::time::timeout(TIMEOUT, connection).await;
}

async fn respond(method: &Method, path: &str, vm: &Handle) -> http::Result<Response<String>> {
    let verdict = |result: Result<(), Refusal>| match result {
        Ok(()) => (StatusCode::OK, "ok\n".to_owned()),
        Err(why) => (StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n")),
    };
    let (code, body) = match path {
        _ if ![Method::GET, Method::HEAD].contains(method) => {
            (StatusCode::METHOD_NOT_ALLOWED, "read-only\n".into())
        }
        "/healthz" => verdict(vm.live().await),
        "/readyz" => verdict(vm.ready().await),
        "/metrics" => (StatusCode::OK, metrics::collect(vm).await),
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
