//! Spotting a request with both `Content-Length` and `Transfer-Encoding` (RFC 9112 §6.1).
//!
//! hyper drops the length, reads the chunks and closes the connection afterwards. That is safe, but it leaves a
//! handler no way to tell and refuse, so the head is looked at on its way in.

const LENGTH: &[u8] = b"content-length:";
const ENCODING: &[u8] = b"transfer-encoding:";

/// Follows one head across reads.
#[derive(Default)]
pub struct Head {
    /// The start of a line whose end has not come yet.
    partial: smallvec::SmallVec<u8, { ENCODING.len() }>,
    begun: bool,
    ended: bool,
    has_length: bool,
    has_encoding: bool,
}

impl Head {
    pub fn is_ambiguous(&self) -> bool {
        self.has_length && self.has_encoding
    }

    pub fn is_under_way(&self) -> bool {
        !self.ended && (self.begun || !self.partial.is_empty())
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    #[inline]
    pub fn feed(&mut self, bytes: &[u8]) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', bytes) {
            if self.partial.is_empty() {
                self.line(&bytes[start..end]);
            } else {
                self.keep(&bytes[start..end]);
                let line = std::mem::take(&mut self.partial);
                self.line(&line);
            }
            if self.ended {
                return;
            }
            start = end + 1;
        }
        self.keep(&bytes[start..]);
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.partial.extend(bytes.iter().copied().take(ENCODING.len() - self.partial.len()));
    }

    #[inline]
    fn line(&mut self, line: &[u8]) {
        let starts =
            |name: &[u8]| line.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
        match line {
            // Blank lines before a request are allowed (§2.2).
            [] | [b'\r'] => self.ended = self.begun,
            [b'c' | b'C', ..] if starts(LENGTH) => self.has_length = true,
            [b't' | b'T', ..] if starts(ENCODING) => self.has_encoding = true,
            _ => self.begun = true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_ambiguous(request: &str, read_size: usize) -> bool {
        let mut head = Head::default();
        for read in request.as_bytes().chunks(read_size) {
            if !head.has_ended() {
                head.feed(read);
            }
        }
        head.is_ambiguous()
    }

    #[test]
    fn only_the_head_counts_however_it_is_split() {
        for size in 1..99 {
            assert!(is_ambiguous(
                "\r\nPOST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\ncontent-length: 4\r\n\r\n",
                size
            ));
            assert!(!is_ambiguous(
                "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\ncontent-length: 4\r\n",
                size
            ));
        }
    }
}
