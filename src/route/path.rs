//! Paths that an origin could read as another route or row than seawall does.
//!
//! Such a request is on no route. Were `/products/1/../2` cached under the tags of product 1, a change to
//! product 2 would never reach it.

use percent_encoding::percent_decode_str;
use smallvec::SmallVec;

use crate::config::Paths;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Ambiguity {
    #[error("the path has a dot segment or a doubled slash")]
    Segment,
    #[error("the path has a ; or \\, or an encoded separator or control character")]
    Separator,
    #[error("the path has a malformed or needless %-escape")]
    Escape,
    #[error("the path is another route's once it is decoded, or when case is ignored")]
    OtherRoute,
}

const CAPITAL: u8 = 1;
const UNUSUAL: u8 = 2;
const SLASH: u8 = 4;
const SLASH_OR_DOT: u8 = 8;

static CLASS: [u8; 256] = {
    let mut table = [0; 256];
    let mut byte = 0;
    while byte < 256 {
        table[byte] = match byte as u8 {
            b'A'..=b'Z' => CAPITAL,
            b'%' | b';' | b'\\' => UNUSUAL,
            b'/' => SLASH | SLASH_OR_DOT,
            b'.' => SLASH_OR_DOT,
            _ => 0,
        };
        byte += 1;
    }
    table
};

/// `routes` are those that `path` matches as it is written.
#[inline]
pub fn check(path: &str, routes: &[usize], paths: &Paths) -> Result<(), Ambiguity> {
    let (mut seen, mut pairs, mut previous) = (0, 0, 0);
    for &byte in path.as_bytes() {
        let class = CLASS[usize::from(byte)];
        seen |= class;
        pairs |= (previous << 1) & class;
        previous = class;
    }
    if seen & UNUSUAL != 0 || pairs & SLASH_OR_DOT != 0 {
        check_unusual(path, routes, paths)
    } else if seen & CAPITAL != 0 || paths.has_capitals() {
        check_case(path, routes, paths)
    } else {
        Ok(())
    }
}

fn check_unusual(path: &str, routes: &[usize], paths: &Paths) -> Result<(), Ambiguity> {
    if path.contains("//") || path.split('/').any(|segment| segment == "." || segment == "..") {
        return Err(Ambiguity::Segment);
    }
    if path.contains([';', '\\']) {
        return Err(Ambiguity::Separator);
    }
    for escape in path.split('%').skip(1) {
        let digits = escape.get(..2).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            // %25 is a separator to an origin that decodes twice.
            Some(b'/' | b'\\' | b';' | b'?' | b'#' | b'%' | 0..0x20 | 0x7f) => {
                return Err(Ambiguity::Separator);
            }
            // No client escapes these (RFC 3986 §2.3), and only some origins route on the decoded form.
            Some(b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'-' | b'.' | b'_') | None => {
                return Err(Ambiguity::Escape);
            }
            Some(_) => {}
        }
    }
    let decoded = percent_decode_str(path).decode_utf8().map_err(|_| Ambiguity::Escape)?;
    if paths.at(&decoded).is_none_or(|(same, _)| same != routes) {
        return Err(Ambiguity::OtherRoute);
    }
    check_case(&decoded, routes, paths)
}

/// Express and ASP.NET take `/products/MINE` for `/products/mine`, not for the product `MINE`.
fn check_case(path: &str, routes: &[usize], paths: &Paths) -> Result<(), Ambiguity> {
    let mut lower = SmallVec::<u8, 256>::from(path.as_bytes());
    lower.make_ascii_lowercase();
    match str::from_utf8(&lower) {
        Ok(lower) if paths.ignoring_case(lower) == Some(routes) => Ok(()),
        _ => Err(Ambiguity::OtherRoute),
    }
}

/// The routes of a path once its trailing slash is removed, or one is added, for an origin that ignores case.
pub fn with_other_ending<'a>(path: &str, paths: &'a Paths) -> Option<&'a [usize]> {
    let mut other: SmallVec<u8, 256> = percent_decode_str(path).collect();
    other.make_ascii_lowercase();
    if path.ends_with('/') {
        other.pop();
    } else {
        other.push(b'/');
    }
    paths.ignoring_case(str::from_utf8(&other).ok()?)
}

/// The path as the most lenient origin reads it, in lower case and with no trailing slash.
pub fn normalized(path: &str) -> String {
    let decoded = percent_decode_str(path).decode_utf8_lossy().to_ascii_lowercase();
    let mut segments = Vec::new();
    for segment in decoded.split(['/', '\\']) {
        match segment.split(';').next().unwrap_or(segment) {
            "" | "." => {}
            ".." => drop(segments.pop()),
            segment => segments.push(segment),
        }
    }
    segments.iter().flat_map(|segment| ["/", segment]).collect()
}
