use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};

use super::*;
use crate::api::Exit;

/// Gives one canned reply to each connection, and reports the requests in lower case.
fn serve(replies: Vec<Vec<u8>>) -> (String, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let (sender, requests) = channel();
    std::thread::spawn(move || {
        for reply in replies {
            let (mut stream, _) = listener.accept().unwrap();
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let _ = sender.send(lines.join("\n").to_lowercase());
            let _ = stream.write_all(&reply);
        }
    });
    (address, requests)
}

fn reply(status_and_headers: &str, length: usize, body: &[u8]) -> Vec<u8> {
    let head = status_and_headers.replace('\n', "\r\n");
    let head = format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n");
    [head.as_bytes(), body].concat()
}

fn image(seed: u8) -> Vec<u8> {
    (0..=250).cycle().take(2000).map(|n| n ^ seed).collect()
}

fn whole(seed: u8) -> Vec<u8> {
    reply("200 OK", 2000, &image(seed))
}

fn request(url: &str) -> Request<'_> {
    let mut request = Request::new(url, false);
    request.client.variable = &|_| None;
    request.pauses = [Duration::ZERO; 3];
    request
}

fn environment(variables: &[(&str, &str)]) -> impl Fn(&str) -> Option<String> + use<> {
    let owned = |(name, value): &(&str, &str)| ((*name).to_owned(), (*value).to_owned());
    let variables: std::collections::BTreeMap<_, _> = variables.iter().map(owned).collect();
    move |name| variables.get(name).cloned()
}

fn download_as(request: &Request, job: &Job) -> Result<Vec<u8>, Failure> {
    // Not the runner's own loop, whose reaper would take the children of other tests.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    let handle = runtime.handle().clone();
    let _context = handle.enter();
    let (_running, ended) = tokio::sync::oneshot::channel::<()>();
    std::thread::spawn(move || runtime.block_on(ended));

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("download");
    let mut sink = Sink::new("URL", Default::default(), Some(&path), job)?;
    run(request, &mut sink, job)?;
    sink.finish()?;
    Ok(std::fs::read(path).unwrap())
}

fn download(request: &Request) -> Result<Vec<u8>, Failure> {
    download_as(request, &super::super::tests::job())
}

fn download_from(replies: Vec<Vec<u8>>) -> (Result<Vec<u8>, Failure>, Vec<String>) {
    let (address, requests) = serve(replies);
    let result = download(&request(&format!("http://{address}/a/image")));
    (result, requests.try_iter().collect())
}

#[test]
fn a_redirect_is_followed_and_credentials_stay_with_their_host() {
    let (mirror, at_mirror) = serve(vec![reply("302 Found\nLocation: d", 0, b""), whole(0)]);
    let (origin, at_origin) = serve(vec![
        reply("301 Moved\nLocation: b", 0, b""),
        reply(&format!("302 Found\nLocation: http://{mirror}/c"), 0, b""),
    ]);
    let url = format!("http://me:pw@{origin}/a?pw");
    assert_eq!(download(&request(&url)), Ok(image(0)));
    let second = at_origin.try_iter().nth(1).unwrap();
    assert!(second.starts_with("get /b ") && second.contains("authorization: basic"));
    let at_mirror: Vec<_> = at_mirror.try_iter().collect();
    assert_eq!(at_mirror.len(), 2);
    for seen in at_mirror {
        assert!(
            !seen.contains("authorization") && !seen.contains("referer"),
            "{seen}"
        );
    }
}

#[test]
fn a_percent_sign_in_a_password_is_sent_as_it_is() {
    let (address, requests) = serve(vec![whole(0)]);
    assert_eq!(
        download(&request(&format!("http://me:a%41@{address}/a"))),
        Ok(image(0))
    );
    // `me:a%41` in base64, in lower case.
    assert!(requests.recv().unwrap().contains("basic bwu6ysu0mq=="));
}

#[test]
fn a_location_is_relative_to_the_request() {
    for (location, wanted) in [
        ("/i?u=http://c/../d", "/i?u=http://c/../d"),
        ("i j", "/a/i%20j"),
        ("./../../i", "/i"),
        ("?new", "/a/image?new"),
    ] {
        let moved = reply(&format!("302 Found\nLocation: {location}"), 0, b"");
        let (result, requests) = download_from(vec![moved, whole(0)]);
        assert_eq!(result, Ok(image(0)));
        assert!(
            requests[1].starts_with(&format!("get {wanted} ")),
            "{requests:?}"
        );
    }
    let (result, _) = download_from(vec![reply("302 Found\nLocation: file:///i", 0, b"")]);
    assert!(result.is_err());
}

#[test]
fn a_loop_of_redirects_ends() {
    let (result, _) = download_from(vec![reply("302 Found\nLocation: /a", 0, b""); 11]);
    assert!(result.unwrap_err().message.contains("without end"));

    let to = |host| {
        reply(
            &format!("302 Found\nLocation: http://{host}.invalid/"),
            0,
            b"",
        )
    };
    let (proxy, requests) = serve(["a", "a", "b"].repeat(4).into_iter().map(to).collect());
    let variables = environment(&[("http_proxy", &proxy)]);
    let mut request = request("http://b.invalid/");
    request.client.variable = &variables;
    assert!(
        download(&request)
            .unwrap_err()
            .message
            .contains("without end")
    );
    assert_eq!(requests.try_iter().count(), 11);
}

#[test]
fn a_busy_server_is_asked_again_but_a_missing_file_is_not() {
    let (result, _) = download_from(vec![reply("503 Busy", 0, b""), whole(0)]);
    assert_eq!(result, Ok(image(0)));
    let (result, requests) = download_from(vec![reply("404 Not Found", 0, b""), whole(0)]);
    assert!(result.unwrap_err().message.contains("404 Not Found"));
    assert_eq!(requests.len(), 1);
}

#[test]
fn a_cut_transfer_resumes() {
    let rest = "206 Partial\nETag: \"1\"\nContent-Range: bytes 700-1999/2000";
    let (result, requests) = download_from(vec![
        reply("200 OK\nETag: \"1\"", 2000, &image(0)[..700]),
        reply(rest, 1300, &image(0)[700..]),
    ]);
    assert_eq!(result, Ok(image(0)));
    assert!(requests[1].contains("range: bytes=700-\nif-range: \"1\""));
}

#[test]
fn halves_of_different_files_are_never_joined() {
    let first = reply("200 OK\nETag: \"1\"", 2000, &image(1)[..700]);
    let (result, _) = download_from(vec![first.clone(), whole(2)]);
    assert_eq!(result, Ok(image(2)));

    let other = "206 Partial\nETag: \"2\"\nContent-Range: bytes 700-1999/2000";
    let (result, _) = download_from(vec![first, reply(other, 1300, &image(2)[700..]), whole(2)]);
    assert_eq!(result, Ok(image(2)));

    let unversioned = reply("200 OK", 2000, &image(1)[..700]);
    let (result, requests) = download_from(vec![unversioned, whole(2)]);
    assert_eq!(result, Ok(image(2)));
    assert!(!requests[1].contains("range"));
}

#[test]
fn a_transfer_that_is_always_cut_fails() {
    let chunked = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2bc\r\n";
    let chunked = [chunked, &image(0)[..700], b"\r\n"].concat();
    for cut in [reply("200 OK", 2000, &image(0)[..700]), chunked] {
        let (result, requests) = download_from(vec![cut; 5]);
        let failure = result.unwrap_err();
        assert!(failure.message.contains("was cut"), "{failure}");
        assert_eq!((failure.exit, requests.len()), (Exit::HostNotReady, 4));
    }
}

/// Only the closing of the connection ends it.
fn unmeasured(body: &[u8]) -> Vec<u8> {
    [b"HTTP/1.0 200 OK\r\n\r\n", body].concat()
}

#[test]
fn an_answer_without_a_length_is_confirmed() {
    let image: Vec<u8> = (0..=250).cycle().take(4096).collect();
    let (all, half) = (unmeasured(&image), unmeasured(&image[..2048]));
    let (no_more, gone) = (reply("416 No", 0, b""), reply("410 Gone", 0, b""));
    let rest = reply("206 Partial", 2048, &image[2048..]);
    let measured = reply("200 OK", 4096, &image);
    for replies in [
        vec![&all, &all],
        vec![&all, &gone],
        vec![&half, &all, &all, &no_more],
        vec![&half, &rest, &measured],
        vec![&half, &measured, &measured],
        vec![&unmeasured(&image[..700]), &unmeasured(b""), &measured],
    ] {
        let (result, requests) = download_from(replies.iter().map(|it| it.to_vec()).collect());
        assert_eq!(
            (result.as_ref(), requests.len()),
            (Ok(&image), replies.len())
        );
    }
    let (result, _) = download_from(vec![unmeasured(&image[..700]); 4]);
    assert!(result.unwrap_err().message.contains("was cut"));
    let (result, _) = download_from(vec![unmeasured(b"<!-- log in -->")]);
    assert!(result.unwrap_err().message.contains("web page"));
}

#[test]
fn a_compressed_stream_resumes_or_starts_anew_and_tells_its_own_end() {
    use super::super::unpack::{Packing, tests::pack};
    let packed = pack(Packing::Xz, &image(0));
    let (all, left) = (packed.len(), packed.len() - 100);
    let cut = reply("200 OK\nETag: \"1\"", all, &packed[..100]);
    let rest = format!("206 Partial\nContent-Range: bytes 100-{}/{all}", all - 1);
    for replies in [
        vec![cut.clone(), reply(&rest, left, &packed[100..])],
        vec![cut, reply("200 OK", all, &packed)],
        vec![unmeasured(&packed[..100]), unmeasured(&packed)],
    ] {
        let (result, requests) = download_from(replies);
        assert_eq!((result, requests.len()), (Ok(image(0)), 2));
    }
}

#[test]
fn a_content_type_refuses_a_page_but_not_an_image() {
    let served = |body: &[u8]| {
        let head = "200 OK\nContent-Type: Text/HTML; charset=utf-8";
        download_from(vec![reply(head, body.len(), body)]).0
    };
    let page = served(&b"Log in. ".repeat(8192)).unwrap_err();
    assert!(page.message.contains("web page"), "{page}");
    assert_eq!(served(&[1; 65536]), Ok(vec![1; 65536]));
}

#[test]
fn a_pause_that_the_server_asks_for_is_kept_unless_it_is_too_long() {
    let busy = |seconds| reply(&format!("429 Slow\nRetry-After: {seconds}"), 0, b"");
    let began = std::time::Instant::now();
    assert_eq!(download_from(vec![busy(1), whole(0)]).0, Ok(image(0)));
    assert!(began.elapsed() >= Duration::from_secs(1));

    let (result, requests) = download_from(vec![busy(301), whole(0)]);
    assert!(result.unwrap_err().message.contains("a pause of 301s"));
    assert_eq!(requests.len(), 1);
    let (result, requests) = download_from(vec![busy(0); 5]);
    assert_eq!(
        (result.unwrap_err().exit, requests.len()),
        (Exit::HostNotReady, 4)
    );
}

#[test]
fn an_archive_is_refused_by_its_first_bytes() {
    let start = [b"PK\x03\x04", &image(0)[..]].concat();
    let (result, requests) = download_from(vec![reply("200 OK", 1 << 30, &start); 2]);
    assert!(result.unwrap_err().message.contains("archive (zip)"));
    assert_eq!(requests.len(), 1);
}

#[test]
fn a_proxy_is_asked_for_the_whole_url() {
    let moved = reply("302 Found\nLocation: http://mirror.invalid/", 0, b"");
    let (proxy, requests) = serve(vec![moved, whole(0)]);
    let variables = environment(&[("http_proxy", &format!("http://me:pw@{proxy}"))]);
    let mut request = request("http://images.invalid:81/a?b");
    request.client.variable = &variables;
    assert_eq!(download(&request), Ok(image(0)));
    let seen = requests.recv().unwrap();
    assert!(seen.starts_with("get http://images.invalid:81/a?b http/1.1\n"));
    assert!(seen.contains("\nhost: images.invalid:81"), "{seen}");
    assert!(seen.contains("\nproxy-authorization: basic "), "{seen}");
    let seen = requests.recv().unwrap();
    assert!(seen.contains("\nproxy-authorization: basic "), "{seen}");
}

fn chosen(variables: &[(&str, &str)], url: &str) -> Option<String> {
    let variables = environment(variables);
    let mut client = request(url).client;
    client.variable = &variables;
    let proxy = client.proxy_for(&url.parse().unwrap()).unwrap();
    proxy.map(|proxy| proxy.host_str().unwrap().to_owned())
}

#[test]
fn each_scheme_has_its_variable() {
    let secure = [
        ("HTTPS_PROXY", "http://secure.test:3128"),
        ("https_proxy", ""),
    ];
    assert_eq!(chosen(&secure, "https://a.test").unwrap(), "secure.test");
    assert_eq!(chosen(&secure, "http://a.test"), None);
    let both = [
        ("all_proxy", "all.test:1"),
        ("http_proxy", "plain.test:1"),
        ("HTTP_PROXY", "upper.test:1"),
    ];
    assert_eq!(chosen(&both, "https://a.test").unwrap(), "all.test");
    assert_eq!(chosen(&both, "http://a.test").unwrap(), "plain.test");
}

#[test]
fn no_proxy_knows_subdomains_and_networks() {
    let list = "a.test, .B.test *.c.test,192.0.2.0/25,::1,[::3],";
    for (host, direct) in [
        ("a.test", true),
        ("x.A.test:8080", true),
        ("xa.test", false),
        ("x.b.test", true),
        ("x.c.test", true),
        ("192.0.2.127", true),
        ("192.0.2.128", false),
        ("[::1]", true),
        ("[::2]", false),
        ("[::3]", true),
    ] {
        let url = format!("http://me:pw@{host}/");
        let proxy = |list| chosen(&[("http_proxy", "proxy.test:1"), ("NO_PROXY", list)], &url);
        assert_eq!(proxy(list).is_none(), direct, "{host}");
        assert_eq!(proxy("*"), None, "{host}");
    }
}

#[test]
fn a_socks_proxy_is_not_passed_over() {
    let (address, requests) = serve(vec![whole(0)]);
    let (url, socks) = (format!("http://{address}/"), format!("socks5://{address}"));
    let variables = environment(&[("all_proxy", &socks)]);
    let mut request = request(&url);
    request.client.variable = &variables;
    let failure = download(&request).unwrap_err();
    assert!(failure.message.contains("an HTTP proxy"), "{failure}");
    assert_eq!(requests.try_iter().count(), 0);
    assert_eq!(
        chosen(&[("all_proxy", &socks), ("no_proxy", "*")], &url),
        None
    );
}

#[test]
fn a_silent_server_times_out_or_is_cancelled() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/", silent.local_addr().unwrap());
    let mut request = request(&url);
    request.client.patience = Duration::from_millis(20);
    let failure = download(&request).unwrap_err();
    assert!(failure.message.contains("timed out"), "{failure}");

    request.client.patience = Duration::from_secs(3600);
    let cancelled = AtomicBool::new(false);
    let started = AtomicBool::new(false);
    let job = Job {
        account: None,
        cancelled: &cancelled,
        // The second report comes from the wait.
        progress: &|_, _| cancelled.store(started.swap(true, Ordering::Relaxed), Ordering::Relaxed),
    };
    let failure = download_as(&request, &job).unwrap_err();
    assert!(failure.message.contains("stopped"), "{failure}");
}
