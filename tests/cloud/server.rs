//! A web server and proxy on the loopback of the test's network namespace. It has one file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::support::{Host, run, wait_until};

#[derive(Clone)]
pub enum Behaviour {
    Serve,
    /// Refuses a HEAD, as for a signed URL.
    OnlyGet,
    /// Closes the connection after this many bytes.
    Cut(u64),
    /// Sends this many bytes, and the rest when the behaviour changes.
    Stall(u64),
    /// Gives no length, and resets the connection after this many bytes.
    Reset(u64),
    /// Answers 503, with this `Retry-After`.
    Busy(u32),
    Redirect(String),
    /// Joins every CONNECT to this address.
    Tunnel(SocketAddr),
}

struct Shared {
    file: String,
    has_tag: bool,
    behaviour: Mutex<Behaviour>,
    requests: Mutex<Vec<String>>,
}

pub struct Server {
    pub address: SocketAddr,
    scheme: &'static str,
    shared: Arc<Shared>,
}

impl Server {
    pub fn http(file: &str) -> Self {
        Self::start(file, false, None)
    }

    /// Its `ETag` follows the file's content.
    pub fn tagged(file: &str) -> Self {
        Self::start(file, true, None)
    }

    /// For 127.0.0.1 and images.test, under the authority that it writes to `ca.pem`.
    pub fn https(host: &Host, file: &str) -> Self {
        let certify = |name: &str, more: &[&str]| {
            let [key, certificate] = ["key", "pem"].map(|end| host.path(&format!("{name}.{end}")));
            let subject = format!("/CN={name}");
            let request = ["openssl", "req", "-x509", "-nodes", "-newkey", "ed25519"];
            let output = ["-subj", &subject, "-keyout", &key, "-out", &certificate];
            run(&[&request, &output[..], more].concat());
            (key, certificate)
        };
        let (ca_key, ca) = certify("ca", &[]);
        let names = "subjectAltName=IP:127.0.0.1,DNS:images.test";
        let signed = ["-CA", &ca, "-CAkey", &ca_key];
        let leaf = ["-addext", names, "-addext", "basicConstraints=CA:FALSE"];
        let (key, certificate) = certify("server", &[signed, leaf].concat());

        #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
        let crypto = Arc::new(rustls::crypto::ring::default_provider());
        let config = ServerConfig::builder_with_provider(crypto)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![CertificateDer::from_pem_file(certificate).unwrap()],
                PrivateKeyDer::from_pem_file(key).unwrap(),
            );
        Self::start(file, false, Some(Arc::new(config.unwrap())))
    }

    fn start(file: &str, has_tag: bool, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            address: listener.local_addr().unwrap(),
            scheme: if tls.is_some() { "https" } else { "http" },
            shared: Arc::new(Shared {
                file: file.to_owned(),
                has_tag,
                behaviour: Mutex::new(Behaviour::Serve),
                requests: Mutex::default(),
            }),
        };
        let shared = Arc::clone(&server.shared);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (shared, tls) = (Arc::clone(&shared), tls.clone());
                thread::spawn(move || {
                    let socket = stream.try_clone()?;
                    match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                        Some(tls) => shared.answer(StreamOwned::new(tls, stream), socket),
                        None => shared.answer(stream, socket),
                    }
                });
            }
        });
        server
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}://{}{path}", self.scheme, self.address)
    }

    pub fn behave(&self, behaviour: Behaviour) {
        *self.shared.behaviour.lock().unwrap() = behaviour;
    }

    /// Each as its method and target.
    pub fn requests(&self) -> Vec<String> {
        self.shared.requests.lock().unwrap().clone()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Lets the stalled connections end.
        self.behave(Behaviour::Serve);
    }
}

impl Shared {
    fn behaviour(&self) -> Behaviour {
        self.behaviour.lock().unwrap().clone()
    }

    fn answer(&self, mut stream: impl Read + Write, socket: TcpStream) -> io::Result<()> {
        let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let Some((request, _)) = head.first().and_then(|line| line.rsplit_once(' ')) else {
            return Ok(());
        };
        let behaviour = self.behaviour();
        self.requests.lock().unwrap().push(request.to_owned());

        let mut file = File::open(&self.file)?;
        let length = file.metadata()?.len();
        let is_head = request.starts_with("HEAD");
        let first_part = match &behaviour {
            Behaviour::OnlyGet if is_head => {
                return send_head(&mut stream, "403 Forbidden\r\nContent-Length: 0");
            }
            Behaviour::Serve | Behaviour::OnlyGet => length,
            Behaviour::Cut(count) | Behaviour::Stall(count) => *count,
            Behaviour::Tunnel(target) => return tunnel(socket, *target),
            Behaviour::Reset(count) => {
                send_head(&mut stream, "200 OK\r\nConnection: close")?;
                io::copy(&mut file.take(*count), &mut stream)?;
                return Ok(rustix::net::sockopt::set_socket_linger(
                    socket,
                    Some(Duration::ZERO),
                )?);
            }
            Behaviour::Busy(seconds) => {
                let head = format!("503 Busy\r\nRetry-After: {seconds}\r\nContent-Length: 0");
                return send_head(&mut stream, &head);
            }
            Behaviour::Redirect(url) => {
                let head = format!("302 Found\r\nLocation: {url}\r\nContent-Length: 0");
                return send_head(&mut stream, &head);
            }
        };
        let mut head = format!("200 OK\r\nContent-Length: {length}");
        if self.has_tag {
            let tag = crc32fast::hash(&std::fs::read(&self.file)?);
            head += &format!("\r\nETag: \"{tag}\"");
        }
        send_head(&mut stream, &head)?;
        if is_head {
            return Ok(());
        }
        io::copy(&mut (&file).take(first_part), &mut stream)?;
        if let Behaviour::Stall(_) = behaviour {
            let goes_on = || !matches!(self.behaviour(), Behaviour::Stall(_));
            wait_until("the test to end the stall", goes_on);
            io::copy(&mut file, &mut stream)?;
        }
        stream.flush()
    }
}

fn send_head(stream: &mut impl Write, head: &str) -> io::Result<()> {
    stream.write_all(format!("HTTP/1.1 {head}\r\n\r\n").as_bytes())?;
    stream.flush()
}

fn tunnel(mut client: TcpStream, target: SocketAddr) -> io::Result<()> {
    let mut target = TcpStream::connect(target)?;
    send_head(&mut client, "200 Connected")?;
    let (mut from, mut to) = (client.try_clone()?, target.try_clone()?);
    thread::spawn(move || io::copy(&mut from, &mut to));
    io::copy(&mut target, &mut client).map(drop)
}
