//! Tells the text that servers and repositories give in place of an image.

/// What kind of text this is, with what to do about it. Plain text is `None`.
pub fn kind(text: &str) -> Option<&'static str> {
    let is_sum = |word: &str| {
        [32, 40, 64, 96, 128].contains(&word.len()) && word.bytes().all(|it| it.is_ascii_hexdigit())
    };
    let text = text.trim_start_matches('\u{feff}').trim_start();
    if text.starts_with("version https://git-lfs") {
        Some("a Git LFS pointer, not a disk image; fetch the file with `git lfs pull`")
    } else if text.starts_with('<') {
        Some(WEB_PAGE)
    } else if text.starts_with(['{', '[']) {
        Some("a JSON document, not a disk image; name the image itself")
    } else if text.split_whitespace().any(is_sum) {
        Some("a list of checksums, not a disk image; name the image that it lists")
    } else {
        None
    }
}

pub const WEB_PAGE: &str = "a web page, not a disk image; name the image itself, at \
                            an address that needs no login";

/// `None` if anything in it is binary, as some of every partition table and file system is.
pub fn as_text(head: &[u8]) -> Option<String> {
    let encoding = encoding_rs::Encoding::for_bom(head).map_or(encoding_rs::UTF_8, |it| it.0);
    let text = encoding.decode(head).0;
    let is_binary = |c: char| c.is_ascii_control() && !c.is_ascii_whitespace();
    // Some are allowed, for the accents of other encodings.
    let unreadable = text.matches(char::REPLACEMENT_CHARACTER).count();
    (!text.contains(is_binary) && unreadable * 4 < head.len()).then(|| text.into_owned())
}

/// By `Content-Type`. Servers also say `text/plain` for any file whose name they do not know.
pub fn is_page_type(content_type: &str) -> bool {
    let name = content_type.split(';').next().unwrap_or_default();
    let name = name.trim().to_ascii_lowercase();
    ["html", "xml", "json"]
        .iter()
        .any(|end| name.ends_with(end))
}
