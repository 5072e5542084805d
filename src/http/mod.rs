//! `/healthz`, `/readyz` and `/metrics`. Nothing here changes the VM.

mod metrics;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use crate::api::{Handle, Refusal};

const MOST_CLIENTS: usize = 64;
/// For a whole connection, which carries one request.
const TIMEOUT: Duration = Duration::from_secs(15);

pub async fn serve(listener: TcpListener, vm: Handle) {
    if let Ok(address) = listener.local_addr() {
        tracing::info!("serving /healthz, /readyz and /metrics on http://{address}");
    }
    let places = Arc::new(Semaphore::new(MOST_CLIENTS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        let vm = vm.clone();
        tokio::spawn(async move {
            let vm = &vm;
            let service = service_fn(|request| async move {
                Ok::<_, Infallible>(respond(request.method(), request.uri().path(), vm).await)
            });
            let mut server = http1::Builder::new();
            let connection = server
                .keep_alive(false)
                .max_buf_size(16 << 10)
                .serve_connection(TokioIo::new(client), service);
            let _ = tokio::time::timeout(TIMEOUT, connection).await;
            drop(place);
        });
    }
}

async fn respond(method: &Method, path: &str, vm: &Handle) -> Response<Full<Bytes>> {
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
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = code;
    response
        .headers_mut()
        .insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response.headers_mut().insert(
        CONTENT_TYPE,
        HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
    );
    response
}
