//! A server's certificate and key, as a `kubernetes.io/tls` Secret holds them.

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{Error, InconsistentKeys};

use crate::spec::fields::{Kind, Shape, field};
use crate::spec::model::Tls;
use crate::spec::reader::{Entry, Section};
use crate::spec::values::Secret;

pub const SHAPE: Shape = Shape::new(&[&[
    field("certFile", Kind::Text)
        .about("The server's certificate in PEM, followed by any intermediate ones.")
        .required(),
    field("keyFile", Kind::Text)
        .about("Its private key in PEM, without a passphrase.")
        .required(),
    field("caFile", Kind::Text).about("The authority's certificate. The default is certFile."),
]]);

pub fn read(section: &Section<'_>) -> Option<Tls> {
    if !section.entry.is_written() {
        // A template with a missing value must not leave the display unencrypted.
        let problem = "is empty; name certFile and keyFile, or remove the field";
        return section.entry.refuse(problem);
    }
    let [certificate, key, authority] = ["certFile", "keyFile", "caFile"].map(|it| section.get(it));
    let chain = pem::<CertificateDer<'_>>(&certificate, "certificate");
    let private = pem::<PrivateKeyDer<'_>>(&key, "private key without a passphrase");
    let authority = pem::<CertificateDer<'_>>(&authority, "certificate");
    let ((chain, leaf), (private, parsed)) = (chain?, private?);
    #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
    let provider = rustls::crypto::ring::default_provider();
    // QEMU's OpenSSL knows more kinds of keys, so only a proven mismatch counts.
    if let Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) =
        CertifiedKey::from_der(vec![leaf], parsed, &provider)
    {
        return key.refuse("is not the key of the first certificate in certFile");
    }
    Some(Tls {
        authority: authority.map_or_else(|| chain.clone(), |(text, _)| text),
        certificate: chain,
        key: private,
    })
}

/// The file's text, and the first `what` in it.
fn pem<T: PemObject>(entry: &Entry<'_>, what: &str) -> Option<(Secret, T)> {
    let content = entry.file_content()?;
    let text = encoding_rs::UTF_8.decode(&content).0.into_owned();
    match T::from_pem_slice(text.as_bytes()) {
        Ok(first) => Some((Secret::new(text), first)),
        Err(_) => entry.refuse(format!(
            "{} holds no {what} in PEM; convert it with openssl",
            entry.file_path()?.display()
        )),
    }
}
