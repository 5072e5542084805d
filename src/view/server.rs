//! Answers the browser.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, HOST, LOCATION, ORIGIN, REFERRER_POLICY};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, http};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::Role;
use uuid::Uuid;

use super::gate::{Gate, Route, Visit};
use crate::control::client::Runner;
use crate::sys::runtime::beside;

type Answer = http::Result<Response<Full<Bytes>>>;
type Broken = Box<dyn Error + Send + Sync>;

pub struct Server {
    runner: Runner,
    novnc: PathBuf,
    gate: Mutex<Gate>,
}

impl Server {
    /// Also returns the token.
    pub fn new(runner: Runner, novnc: PathBuf) -> (Self, String) {
        let [token, session] = [(); 2].map(|()| Uuid::new_v4().simple().to_string());
        let gate = Mutex::new(Gate::new(token.clone(), session));
        let server = Self {
            runner,
            novnc,
            gate,
        };
        (server, token)
    }

    pub async fn serve(self, listener: TcpListener) -> ! {
        let server = Arc::new(self);
        loop {
            match listener.accept().await {
                Ok((browser, _)) => drop(tokio::spawn(server.clone().converse(browser))),
                // Out of descriptors, until an idle client is dropped.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn converse(self: Arc<Self>, browser: TcpStream) {
        let _ = browser.set_nodelay(true);
        let service = service_fn(|request| std::future::ready(self.respond(request)));
        // With a timer, hyper drops a client that sends no request.
        let connection = (http1::Builder::new().timer(TokioTimer::new()))
            .serve_connection(TokioIo::new(browser), service);
        let _ = connection.with_upgrades().await;
    }

    fn respond(&self, request: Request<Incoming>) -> Answer {
        let header = |name| Some(request.headers().get(name)?.to_str().unwrap_or_default());
        let visit = Visit {
            host: header(HOST).unwrap_or_default(),
            origin: header(ORIGIN),
            path: request.uri().path(),
            query: request.uri().query().unwrap_or_default(),
        };
        let route = (self.gate.lock().unwrap_or_else(PoisonError::into_inner)).route(&visit);
        match route {
            Route::Refuse(why) => text(StatusCode::FORBIDDEN, why),
            Route::Redirect(to) => (Response::builder().status(StatusCode::SEE_OTHER))
                .header(LOCATION, to)
                .body(Full::default()),
            Route::File(path) => file(&self.novnc.join(path)),
            Route::Screen => match create_response_with_body(&request, Full::default) {
                Ok(response) => {
                    tokio::spawn(relay(self.runner.clone(), hyper::upgrade::on(request)));
                    Ok(response)
                }
                Err(error) => text(StatusCode::BAD_REQUEST, &error.to_string()),
            },
        }
    }
}

fn text(code: StatusCode, text: &str) -> Answer {
    (Response::builder().status(code))
        .header(CONTENT_TYPE, "text/plain; charset=utf-8")
        .body(format!("{text}\n").into())
}

fn file(path: &Path) -> Answer {
    let Ok(content) = std::fs::read(path) else {
        return text(StatusCode::NOT_FOUND, "noVNC has no such file.");
    };
    // A browser finds out the other kinds by itself.
    let kind = match path.extension().and_then(|it| it.to_str()) {
        Some("html") => "text/html",
        Some("js") => "text/javascript",
        Some("css") => "text/css",
        Some("svg") => "image/svg+xml",
        _ => "application/octet-stream",
    };
    (Response::builder().header(CONTENT_TYPE, kind))
        .header(REFERRER_POLICY, "no-referrer")
        .body(content.into())
}

/// The page says when the connection has ended, and tries again.
async fn relay(runner: Runner, upgrade: OnUpgrade) -> Result<(), Broken> {
    let screen = beside(move || runner.screen()).map_err(|it| it.message)?;
    let screen = screen.await??;
    screen.set_nonblocking(true)?;
    let (mut from_qemu, mut to_qemu) = UnixStream::from_std(screen)?.into_split();
    let browser = TokioIo::new(upgrade.await?);
    let browser = WebSocketStream::from_raw_socket(browser, Role::Server, None).await;
    let (mut to_browser, mut from_browser) = browser.split();
    let keys = async {
        while let Some(message) = from_browser.next().await {
            if let Message::Binary(bytes) = message? {
                to_qemu.write_all(&bytes).await?;
            }
        }
        Ok(())
    };
    let pictures = async {
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = from_qemu.read(&mut buffer).await? {
            let piece = Message::binary(buffer[..length].to_vec());
            to_browser.send(piece).await?;
        }
        Ok(())
    };
    tokio::select! {
        end = keys => end,
        end = pictures => end,
    }
}
