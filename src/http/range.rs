//! The `Range` header (RFC 9110 §14.2).

use std::ops::Range;

use http::HeaderMap;
use http::header::RANGE;

use super::fields;

#[derive(Debug, PartialEq, Eq)]
pub enum Selection {
    Part(Range<usize>),
    Unsatisfiable,
}

pub fn is_in_bytes(header: &[u8]) -> bool {
    fields::split_once(header, b'=').0.eq_ignore_ascii_case(b"bytes")
}

/// Whether the request has a range that only the origin can read, such as `items=2-3` or `2-3`. Such a range is part
/// of the key and of the fill.
pub fn is_for_origin(request: &HeaderMap) -> bool {
    request.get_all(RANGE).iter().any(|line| !is_in_bytes(line.as_bytes()))
}

/// `None` means the whole body: a server may ignore a `Range`, and this one ignores all but one range of bytes.
pub fn select(header: &[u8], length: usize) -> Option<Selection> {
    let mut ranges = fields::split(fields::split_once(header, b'=').1?);
    let (first, last) = fields::split_once(ranges.next()?, b'-');
    if !is_in_bytes(header) || ranges.next().is_some() || length == 0 {
        return None;
    }
    let length = length as u64;
    let (start, end) = match (first, last?) {
        (b"", suffix) => (length.saturating_sub(fields::number(suffix)?), length),
        (first, b"") => (fields::number(first)?, length),
        (first, last) => {
            let start = fields::number(first)?;
            (start, fields::number(last).filter(|&last| last >= start)?.saturating_add(1).min(length))
        }
    };
    Some(if start < end { Selection::Part(start as usize..end as usize) } else { Selection::Unsatisfiable })
}

#[cfg(test)]
mod tests {
    use super::Selection::*;
    use super::*;

    #[test]
    fn ranges_of_ten_bytes() {
        for (header, expected) in [
            ("bytes=0-1", Some(Part(0..2))),
            ("bytes=7-", Some(Part(7..10))),
            ("bytes=-3", Some(Part(7..10))),
            ("bytes=-30", Some(Part(0..10))),
            ("bytes=9-99999999999999999999999", Some(Part(9..10))),
            ("bytes=10-", Some(Unsatisfiable)),
            ("bytes=-0", Some(Unsatisfiable)),
            ("bytes=3-2", None),
            ("bytes=0-1,3-4", None),
            ("bytes=-", None),
            ("items=0-1", None),
        ] {
            assert_eq!(select(header.as_bytes(), 10), expected, "{header}");
        }
    }
}
