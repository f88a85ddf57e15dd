//! The origin's answer for one missing key, in a form that can be given for another.

use std::iter::zip;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, DATE, ETAG, LAST_MODIFIED};
use http::{HeaderMap, StatusCode};
use memchr::memmem;

/// A word of this length with a digit in it is taken for a time or an id.
const VOLATILE_LENGTH: usize = 8;

#[derive(Clone)]
pub struct Refusal {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// `None` if it could not be read.
    body: Option<Vec<Piece>>,
    echoes: Vec<String>,
}

#[derive(Clone, PartialEq)]
enum Piece {
    Text(Bytes),
    /// The request's own text with this index, such as its path or its key.
    Echo(usize),
}

impl Refusal {
    /// `body` is decoded, and `echoes` are the texts of the request that it may repeat.
    pub fn new(status: StatusCode, mut headers: HeaderMap, body: Option<Bytes>, echoes: Vec<String>) -> Self {
        for name in [CONTENT_ENCODING, DATE, ETAG, LAST_MODIFIED] {
            headers.remove(name);
        }
        Self { status, headers, body: body.map(|body| pieces(&body, &echoes)), echoes }
    }

    /// Whether the bodies are the same but for their echoes and, unless `exactly`, for times and ids.
    pub fn has_body_like(&self, other: &Self, exactly: bool) -> bool {
        // As in `ORD00000077`, for the key 77.
        let is_made_from_echo = |one: &[u8], two: &[u8]| {
            let has = |word: &[u8], echo: &String| {
                memmem::find(&word.to_ascii_lowercase(), echo.to_ascii_lowercase().as_bytes()).is_some()
            };
            zip(&self.echoes, &other.echoes).any(|(a, b)| a != b && has(one, a) && has(two, b))
        };
        let is_same_word = |(one, two): (&[u8], &[u8])| {
            one == two || (steady_part(one) == steady_part(two) && !is_made_from_echo(one, two))
        };
        let is_alike = |pair: (&Piece, &Piece)| match pair {
            (Piece::Text(one), Piece::Text(two)) if !exactly => {
                words(one).count() == words(two).count() && zip(words(one), words(two)).all(is_same_word)
            }
            (one, two) => one == two,
        };
        let Some((one, two)) = self.body.as_ref().zip(other.body.as_ref()) else { return false };
        one.len() == two.len() && zip(one, two).all(is_alike)
    }

    /// The body for another request. `None` if it would repeat a text that the origin might have escaped.
    pub fn body(&self, echoes: impl FnOnce() -> Vec<String>) -> Option<Bytes> {
        let pieces = self.body.as_ref()?;
        if let [Piece::Text(text)] = &pieces[..] {
            return Some(text.clone());
        }
        let (echoes, mut body) = (echoes(), vec![]);
        for piece in pieces {
            body.extend_from_slice(match piece {
                Piece::Text(text) => text,
                Piece::Echo(index) => echoes.get(*index).filter(|echo| is_plain(echo))?.as_bytes(),
            });
        }
        Some(body.into())
    }

    pub fn size(&self) -> usize {
        let text = |piece: &Piece| if let Piece::Text(text) = piece { text.len() } else { 0 };
        self.body.iter().flatten().map(|piece| size_of::<Piece>() + text(piece)).sum()
    }
}

/// Whether a text is written the same in JSON, HTML and a URL.
fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b'.' | b'/'))
}

/// Cuts a body at each echo that stands as a word of its own. The first of `echoes` that fits counts.
fn pieces(body: &Bytes, echoes: &[String]) -> Vec<Piece> {
    let is_inside_word = |at: usize| {
        at > 0 && body.get(at - 1..=at).is_some_and(|two| two.iter().all(u8::is_ascii_alphanumeric))
    };
    let (mut pieces, mut start, mut at) = (vec![], 0, 0);
    while at < body.len() {
        let is_here = |echo: &String| {
            !echo.is_empty()
                && body[at..].starts_with(echo.as_bytes())
                && !is_inside_word(at)
                && !is_inside_word(at + echo.len())
        };
        match echoes.iter().position(is_here) {
            Some(index) => {
                pieces.extend([Piece::Text(body.slice(start..at)), Piece::Echo(index)]);
                at += echoes[index].len();
                start = at;
            }
            None => at += 1,
        }
    }
    pieces.push(Piece::Text(body.slice(start..)));
    pieces
}

fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_' | b':' | b'.' | b'+')
}

/// A text's words, each with the byte that ends it.
fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split_inclusive(|byte| !is_in_word(byte))
}

/// Of a time or an id, only the byte that ends it is left.
fn steady_part(word: &[u8]) -> &[u8] {
    let (letters, end) = word.split_at(word.len() - usize::from(!word.last().is_some_and(is_in_word)));
    if letters.len() >= VOLATILE_LENGTH && letters.iter().any(u8::is_ascii_digit) { end } else { word }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn echoes(key: &str) -> Vec<String> {
        vec![format!("/p/{key}"), key.into()]
    }

    fn refusal(body: &str, key: &str) -> Refusal {
        let body = Bytes::from(body.replace('$', key));
        Refusal::new(StatusCode::NOT_FOUND, HeaderMap::new(), Some(body), echoes(key))
    }

    #[test]
    fn a_body_that_repeats_the_key_is_given_with_the_next_key() {
        let body = r#"{"status":404,"path":"/p/$","detail":"no product $"}"#;
        assert!(refusal(body, "4").has_body_like(&refusal(body, "987654321"), true));
        assert_eq!(refusal(body, "4").body(|| echoes("77")).unwrap(), body.replace('$', "77"));
        assert!(!refusal(body, "404").has_body_like(&refusal(body, "5"), false));
        assert_eq!(refusal(body, "4").body(|| echoes("<script>")), None);
        assert_eq!(refusal("gone", "4").body(|| echoes("<script>")).unwrap(), "gone");
    }

    #[test]
    fn bodies_may_differ_in_times_and_ids_only() {
        let [first, later, other] = [
            r#"{"at":"2026-01-05 17:53:47.1Z","trace":"9f1c22ab90","hint":"blue"}"#,
            r#"{"at":"2026-01-06 09:00:00.123Z","trace":"00c0ffee12","hint":"blue"}"#,
            r#"{"at":"2026-01-05 17:53:47.1Z","trace":"9f1c22ab90","hint":"red"}"#,
        ]
        .map(|body| refusal(body, "x"));
        assert!(first.has_body_like(&later, false) && !first.has_body_like(&later, true));
        assert!(!first.has_body_like(&other, false));
        let padded = "Order ORD0000$ not found";
        assert!(!refusal(padded, "5007").has_body_like(&refusal(padded, "7770"), false));
    }
}
