//! What a proxy removes from and adds to the messages that it forwards (RFC 9110 §7.6).

use std::io::Write;
use std::net::IpAddr;

use http::header::{CONNECTION, FORWARDED, HOST, TE, UPGRADE, VIA};
use http::{HeaderMap, HeaderName, HeaderValue, Version};
use smallvec::SmallVec;

use super::fields;

pub static X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub static X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
pub static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

fn is_hop_by_hop(name: &[u8]) -> bool {
    matches!(
        name,
        b"connection"
            | b"keep-alive"
            | b"proxy-connection"
            | b"proxy-authenticate"
            | b"proxy-authentication-info"
            | b"proxy-authorization"
            | b"te"
            | b"transfer-encoding"
            | b"upgrade"
            | b"http2-settings"
    )
}

/// Removes the headers that `Connection` names, other than the standard ones (§7.6.1).
///
/// A request needs this before it is keyed. Otherwise `Connection: x-tenant` would store, under one tenant's
/// key, the answer to a request that reached the origin with no tenant.
#[inline]
pub fn strip_connection_options(headers: &mut HeaderMap) {
    let is_standard = |option: &[u8]| {
        ["keep-alive", "close", "upgrade", "te"].iter().any(|s| option.eq_ignore_ascii_case(s.as_bytes()))
    };
    let named: Vec<_> = fields::members(headers, &CONNECTION)
        .filter(|option| !is_standard(option))
        .filter_map(|option| HeaderName::from_bytes(option).ok())
        .collect();
    for name in named {
        headers.remove(name);
    }
}

/// Removes every header that is about one connection (§7.6.1, RFC 9111 §3.1).
pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let present: SmallVec<HeaderName, 4> =
        headers.keys().filter(|name| is_hop_by_hop(name.as_str().as_bytes())).cloned().collect();
    if present.contains(&CONNECTION) {
        strip_connection_options(headers);
    }
    for name in present {
        headers.remove(name);
    }
}

/// The protocol that a request asks to switch to (§7.8).
///
/// `h2c` is declined: some clients offer it on every request, and its tunnel would carry requests past the proxy.
pub fn upgrade(request: &HeaderMap) -> Option<&HeaderValue> {
    let protocol = request.get(UPGRADE)?;
    let has =
        |name, token: &[u8]| fields::members(request, name).any(|member| member.eq_ignore_ascii_case(token));
    (has(&CONNECTION, b"upgrade") && !has(&UPGRADE, b"h2c")).then_some(protocol)
}

/// Restores, after stripping, the headers that ask for or confirm a switch of protocol.
pub fn set_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, protocol);
}

/// Turns a client's headers into those for the origin. `peer` is absent on a Unix socket.
///
/// Forwarding headers that arrive are kept, since the origin would have seen them without the proxy.
pub fn request(headers: &mut HeaderMap, version: Version, peer: Option<IpAddr>, tls: bool) {
    let upgrade = upgrade(headers).filter(|_| version == Version::HTTP_11).cloned();
    let takes_trailers = fields::members(headers, &TE).any(|coding| coding.eq_ignore_ascii_case(b"trailers"));
    strip_hop_by_hop(headers);
    if let Some(protocol) = upgrade {
        set_upgrade(headers, protocol);
    }
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    add_via(headers, version);

    let scheme = if tls { "https" } else { "http" };
    headers.entry(&X_FORWARDED_PROTO).or_insert(HeaderValue::from_static(scheme));
    if let Some(host) = headers.get(HOST).cloned() {
        headers.entry(&X_FORWARDED_HOST).or_insert(host);
    }
    let Some(peer) = peer else { return };
    extend_list(headers, &X_FORWARDED_FOR, format_args!("{peer}"));
    // RFC 7239 §4. Starting this header would make frameworks that prefer it overlook the ones above.
    if headers.contains_key(FORWARDED) {
        match peer {
            IpAddr::V4(_) => extend_list(headers, &FORWARDED, format_args!("for={peer};proto={scheme}")),
            IpAddr::V6(_) => {
                extend_list(headers, &FORWARDED, format_args!("for=\"[{peer}]\";proto={scheme}"))
            }
        }
    }
}

/// §7.6.3. `version` is that of the message as it was received.
fn add_via(headers: &mut HeaderMap, version: Version) {
    let hop = match version {
        Version::HTTP_10 => "1.0 seawall",
        Version::HTTP_2 => "2 seawall",
        _ => "1.1 seawall",
    };
    if headers.contains_key(VIA) {
        extend_list(headers, &VIA, format_args!("{hop}"));
    } else {
        headers.insert(VIA, HeaderValue::from_static(hop));
    }
}

/// Leaves one line, because many servers read only the first.
fn extend_list(headers: &mut HeaderMap, name: &HeaderName, member: std::fmt::Arguments<'_>) {
    let mut list = Vec::with_capacity(48);
    for line in headers.get_all(name) {
        list.extend_from_slice(line.as_bytes());
        list.extend_from_slice(b", ");
    }
    if list.write_fmt(member).is_ok()
        && let Ok(list) = HeaderValue::from_bytes(&list)
    {
        headers.insert(name, list);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::header_map;

    fn forwarded(lines: &str) -> HeaderMap {
        let mut headers = header_map(lines);
        request(&mut headers, Version::HTTP_11, Some([10, 0, 0, 1].into()), true);
        headers
    }

    #[test]
    fn a_first_hop_describes_the_client() {
        let sent = forwarded("host: a\nconnection: close, X-Hop\nx-hop: 1\nte: gzip\nproxy-authorization: x");
        let expected = "host: a\nvia: 1.1 seawall\nx-forwarded-for: 10.0.0.1\nx-forwarded-host: a\nx-forwarded-proto: https";
        assert_eq!(sent, header_map(expected));
    }

    #[test]
    fn a_later_hop_extends_the_chain() {
        let sent = forwarded(
            "via: 2 lb\nx-forwarded-for: a\nx-forwarded-for: b\nx-forwarded-proto: http\nforwarded: for=a",
        );
        assert_eq!(sent[VIA], "2 lb, 1.1 seawall");
        assert_eq!(sent[&X_FORWARDED_FOR], "a, b, 10.0.0.1");
        assert_eq!(sent[&X_FORWARDED_PROTO], "http");
        assert_eq!(sent[FORWARDED], "for=a, for=10.0.0.1;proto=https");
    }

    #[test]
    fn upgrades_survive_except_to_h2c() {
        assert_eq!(forwarded("connection: keep-alive, Upgrade\nupgrade: websocket")[UPGRADE], "websocket");
        let h2c = forwarded("connection: Upgrade, HTTP2-Settings\nupgrade: h2c\nhttp2-settings: x");
        assert!(!h2c.contains_key(UPGRADE) && !h2c.contains_key("http2-settings"));
    }
}
