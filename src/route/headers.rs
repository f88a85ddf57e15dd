//! What each request header means for the key.

use foldhash::HashMap;
use http::HeaderName;
use wildmatch::WildMatch;

use super::known::{
    ADDRESS_HEADERS, CLIENT_HEADERS, CREDENTIAL_HEADERS, CREDENTIAL_WORDS, HARMLESS_HEADERS,
    STEERING_HEADERS, names, prefixes, suffixes,
};

const COMMON: &str = "accept accept-language origin content-type x-requested-with cf-ipcountry x-request-id \
                      x-correlation-id x-amzn-trace-id x-request-start x-real-ip cf-connecting-ip true-client-ip";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Not keyed, and sent with a shared fill.
    Harmless,
    /// Not keyed, and kept out of a shared fill.
    Client,
    /// Not keyed, and replaced in a shared fill.
    Address,
    Keyed,
    /// Keyed, because nothing says that it is harmless.
    Unknown,
    Credential,
    Cookie,
    Host,
    /// Keyed without the addresses in it.
    Forwarded,
    /// Keyed without Sentry's members.
    Baggage,
    /// Keyed unless it is in bytes.
    Range,
}

pub struct HeaderRules {
    by_name: HashMap<Box<str>, Role>,
    by_prefix: Vec<(&'static str, Role)>,
    by_suffix: Vec<(&'static str, Role)>,
    credential_words: Vec<&'static str>,
    ignored: Vec<WildMatch>,
}

impl HeaderRules {
    /// `ignored` are lower-case globs, and `keyed` wins over them.
    pub fn new(ignored: &[String], keyed: &[HeaderName]) -> Self {
        let lists = [
            (STEERING_HEADERS, Role::Keyed),
            (CREDENTIAL_HEADERS, Role::Credential),
            (HARMLESS_HEADERS, Role::Harmless),
            (CLIENT_HEADERS, Role::Client),
            (ADDRESS_HEADERS, Role::Address),
        ];
        let with_role = |role| move |name| (name, role);
        let mut rules = Self {
            by_name: (lists.iter().flat_map(|&(list, role)| names(list).map(with_role(role))))
                .filter(|(name, _)| !name.contains('*'))
                .chain([("forwarded", Role::Forwarded), ("baggage", Role::Baggage), ("range", Role::Range)])
                .map(|(name, role)| (name.into(), role))
                .collect(),
            by_prefix: lists.iter().flat_map(|&(list, role)| prefixes(list).map(with_role(role))).collect(),
            by_suffix: lists.iter().flat_map(|&(list, role)| suffixes(list).map(with_role(role))).collect(),
            credential_words: names(CREDENTIAL_WORDS).collect(),
            ignored: ignored.iter().map(|glob| WildMatch::new(glob)).collect(),
        };
        // Most requests have some of these, so they are looked up rather than worked out.
        for name in COMMON.split(' ') {
            let role = rules.work_out(name);
            rules.by_name.insert(name.into(), if role == Role::Unknown { Role::Keyed } else { role });
        }
        // A header that is named in full is ignored whatever it is. A glob is not that deliberate.
        let is_left_out = |name: &str| matches!(rules.role(name), Role::Client | Role::Address | Role::Range);
        let ignored: Vec<_> = ignored
            .iter()
            .filter(|name| !is_left_out(name))
            .map(|name| (name.as_str(), Role::Harmless))
            .collect();
        let is_listed_credential = |name: &str| {
            names(CREDENTIAL_HEADERS).any(|known| known == name)
                || prefixes(CREDENTIAL_HEADERS).any(|p| name.starts_with(p))
        };
        let keyed = keyed.iter().map(|name| {
            (name.as_str(), if is_listed_credential(name.as_str()) { Role::Credential } else { Role::Keyed })
        });
        let fixed = [("host", Role::Host), ("cookie", Role::Cookie)];
        let overrides = ignored.into_iter().chain(keyed).chain(fixed);
        rules.by_name.extend(overrides.map(|(name, role)| (name.into(), role)));
        rules
    }

    /// Off a route nobody has looked at what the origin reads, so no header that is a credential, or that steers the
    /// origin, can be ignored.
    pub fn off_route(ignored: &[String], keyed: &[HeaderName]) -> Self {
        let plain = Self::new(&[], &[]);
        let matters = |name: &&String| {
            plain.role(name) == Role::Credential || names(STEERING_HEADERS).any(|known| known == *name)
        };
        let ignored = ignored.iter().filter(|name| name.contains('*') || !matters(name));
        Self::new(&ignored.cloned().collect::<Vec<_>>(), keyed)
    }

    #[inline]
    pub fn role(&self, name: &str) -> Role {
        self.by_name.get(name).copied().unwrap_or_else(|| self.work_out(name))
    }

    fn work_out(&self, name: &str) -> Role {
        // CGI, WSGI and Rack read `X_Api_Key` as `X-Api-Key`. It is never harmless by that spelling, though.
        if name.contains('_') {
            let dashed = name.replace('_', "-");
            if self.role(&dashed) == Role::Credential {
                return Role::Credential;
            } else if self.by_name.get(dashed.as_str()) == Some(&Role::Keyed) {
                return Role::Keyed;
            }
        }
        let name_bytes = name.as_bytes();
        let has_word_at = |start: usize| {
            let rest = &name_bytes[start..];
            let is_whole =
                |word: &&str| rest.get(word.len()).is_none_or(|next| *next == b'-') && begins(rest, word);
            (start == 0 || name_bytes[start - 1] == b'-') && self.credential_words.iter().any(is_whole)
        };
        if let Some((_, role)) = self.by_prefix.iter().find(|(prefix, _)| begins(name_bytes, prefix)) {
            *role
        } else if (0..name.len()).any(has_word_at) {
            Role::Credential
        } else if let Some((_, role)) = self.by_suffix.iter().find(|(suffix, _)| ends(name_bytes, suffix)) {
            *role
        } else if self.ignored.iter().any(|glob| glob.matches(name)) {
            Role::Harmless
        } else {
            Role::Unknown
        }
    }
}

/// `starts_with`, without its call to `memcmp`: nearly every comparison here ends at one of the first bytes.
pub fn begins(text: &[u8], prefix: &str) -> bool {
    text.len() >= prefix.len() && prefix.bytes().zip(text).all(|(a, b)| a == *b)
}

/// The same for `ends_with`.
fn ends(text: &[u8], suffix: &str) -> bool {
    text.len() >= suffix.len() && suffix.bytes().rev().zip(text.iter().rev()).all(|(a, b)| a == *b)
}

/// The pairs of a `Forwarded` line (RFC 7239), each with the separator after it, and whether it holds an address.
pub fn forwarded_pairs(line: &[u8]) -> impl Iterator<Item = (&[u8], bool)> {
    line.split_inclusive(|byte| matches!(byte, b';' | b',')).map(|pair| {
        let mut parts = pair.trim_ascii_start().split(|&byte| byte == b'=');
        let is_address = parts
            .next()
            .is_some_and(|name| name.eq_ignore_ascii_case(b"for") || name.eq_ignore_ascii_case(b"by"));
        // Anything but one plain value might hide another pair from this reader and not from the origin's.
        let is_plain = parts.next().is_some_and(|value| {
            value.iter().filter(|&&byte| byte == b'"').count() % 2 == 0 && !value.contains(&b'\\')
        });
        (pair, is_address && is_plain && parts.next().is_none())
    })
}

/// A `Forwarded` line without its addresses. The rest names the site, so it is keyed.
pub fn forwarded_site(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    forwarded_pairs(line).map(|(pair, is_address)| match pair.last() {
        _ if !is_address => pair,
        Some(b',') => b",",
        _ => b"",
    })
}

/// The members of a `Baggage` line that may name a user or tenant. Sentry's describe the trace, and differ each time.
pub fn baggage_context(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|member| !begins(member, "sentry-"))
}
