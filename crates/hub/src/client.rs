//! The requests that vkinfer makes of the hub.

use std::ops::Range;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::Settings;
use crate::error::{Error, Result};

const MAX_LISTING_BYTES: u64 = 32 << 20;
const MAX_LISTING_PAGES: usize = 100;

/// A repository at one commit. Every name in it is safe to join to a folder.
pub(crate) struct Listing {
    pub commit: String,
    pub files: Vec<RemoteFile>,
}

#[derive(Clone, Debug)]
pub(crate) struct RemoteFile {
    pub path: String,
    pub size: u64,
    /// SHA-256 for a large file, otherwise Git's SHA-1 of the blob.
    pub hash: String,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

pub(crate) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

fn stays_inside(path: &str) -> bool {
    path.split('/').all(|part| !["", ".", ".."].contains(&part) && !part.contains(['\\', ':', '\0']))
}

fn percent_encode(path: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-_.~".contains(&byte);
    path.bytes()
        .map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect::<Vec<_>>()
        .concat()
}

pub(crate) struct Client<'a> {
    agent: Agent,
    pub settings: &'a Settings,
    pub repo: &'a str,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings, repo: &'a str) -> Client<'a> {
        // The other provider adds post-quantum key exchange, and a large C library to every build.
        #[allow(deprecated)]
        let tls = (TlsConfig::builder().root_certs(RootCerts::PlatformVerifier))
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("vkinfer/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // The token follows a renamed repository, but never goes on to a storage host.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(settings.patience))
            .timeout_connect(Some(settings.patience))
            .timeout_per_read(Some(settings.patience));
        Client { agent: config.build().new_agent(), settings, repo }
    }

    pub fn unreachable(&self, cause: impl std::fmt::Display) -> Error {
        Error::Unreachable(format!("cannot get {} from {}: {cause}", self.repo, self.settings.endpoint))
    }

    fn get(&self, url: &str, range: Option<Range<u64>>) -> Result<Response<Body>> {
        let mut request = self.agent.get(url);
        if let Some(token) = &self.settings.token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("Range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        let (response, repo) = (request.call().map_err(|error| self.unreachable(error))?, self.repo);
        match response.status().as_u16() {
            200 | 206 => Ok(response),
            404 => Err(Error::NotFound(format!("{repo} was not found on the hub (HTTP 404); check its spelling"))),
            status @ (401 | 403) => Err(Error::Refused(format!(
                "the hub refused {repo} (HTTP {status}): it does not exist, or is private or gated; if you have \
                 access, accept its terms on the hub and set HF_TOKEN"
            ))),
            status @ (408 | 429 | 500..) => Err(self.unreachable(format_args!("HTTP {status}; try again later"))),
            status => Err(Error::Refused(format!("the hub answered HTTP {status} for {repo}"))),
        }
    }

    /// Returns the body, and the next page's address if there is one on the same hub.
    fn json<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let mut response = self.get(url, None)?;
        let link = response.headers().get("link").and_then(|link| link.to_str().ok()).unwrap_or_default();
        let next =
            link.split(',').find(|part| part.contains("rel=\"next\"")).and_then(|part| part.split(['<', '>']).nth(1));
        let next = next
            .and_then(|next| next.split_once("/api/"))
            .map(|(_, rest)| format!("{}/api/{rest}", self.settings.endpoint));
        let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
        let parsed = serde_json::from_slice(&body.map_err(|error| self.unreachable(error))?);
        Ok((parsed.map_err(|error| self.unreachable(format_args!("its answer is not a listing ({error})")))?, next))
    }

    pub fn list(&self) -> Result<Listing> {
        let api = format!("{}/api/models/{}", self.settings.endpoint, self.repo);
        let (Revision { sha: commit }, _) = self.json(&format!("{api}/revision/main"))?;
        if !is_hash(&commit) {
            return Err(Error::Refused(format!("the hub gave the bad commit id {commit:?}")));
        }
        let (mut files, mut page) = (Vec::new(), Some(format!("{api}/tree/{commit}?recursive=true")));
        for _ in 0..MAX_LISTING_PAGES {
            let Some(url) = page else { break };
            let entries: Vec<TreeEntry>;
            (entries, page) = self.json(&url)?;
            for entry in entries.into_iter().filter(|entry| entry.kind == "file" && stays_inside(&entry.path)) {
                files.push(RemoteFile {
                    path: entry.path,
                    size: entry.size,
                    hash: entry.lfs.map_or(entry.oid, |lfs| lfs.oid),
                });
            }
        }
        Ok(Listing { commit, files })
    }

    /// Starts reading a file at `from`. Returns where the body really starts: a server may ignore ranges.
    pub fn read(
        &self,
        commit: &str,
        file: &RemoteFile,
        range: Range<u64>,
    ) -> Result<(u64, impl std::io::Read + use<>)> {
        let url = format!("{}/{}/resolve/{commit}/{}", self.settings.endpoint, self.repo, percent_encode(&file.path));
        let response = self.get(&url, Some(range.clone()).filter(|range| *range != (0..file.size)))?;
        let start = if response.status() == 206 { range.start } else { 0 };
        Ok((start, response.into_body().into_reader()))
    }
}
