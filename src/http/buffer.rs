//! Reading a response body into memory, or finding out that it has to stream.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::{Instant, timeout_at};

use super::{Body, BoxError};

/// How many bodies of the largest size may have been read ahead of their clients.
const READ_AHEAD_BODIES: usize = 8;
/// This much is always allowed: a connection's own buffers hold more.
const FREE_READ_AHEAD: usize = 512 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub max_bytes: usize,
    /// For a body of unknown length, if this is less.
    pub max_unsized: usize,
    /// How long a body of unknown length is held back. It may be a stream that its client reads as it comes. With
    /// `None` it is waited for like one of known length.
    pub patience: Option<Duration>,
    /// How long a body of known length may be silent, and how long it is held back while it trickles.
    pub timeout: Duration,
}

#[derive(Debug)]
pub enum Buffered {
    /// In an allocation of its own size, so that keeping it does not keep a connection's read buffer.
    Whole(Bytes),
    /// The same body from its first byte.
    Stream(Body, Unbuffered),
    /// It has to stream, and what was read of it could not be kept.
    NoRoom(Unbuffered),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unbuffered {
    TooLarge,
    Trailers,
    Slow,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the response body was cut short")]
    CutShort(#[source] BoxError),
    #[error("the response body stopped arriving")]
    TimedOut,
}

/// Counts the bytes that were read of bodies that then had to stream, until their clients have taken them.
#[derive(Default)]
pub struct ReadAhead(Arc<AtomicUsize>);

struct Counted(Box<[u8]>, Arc<AtomicUsize>);

impl ReadAhead {
    fn keep(&self, data: Vec<u8>, most: usize) -> Option<Bytes> {
        let held = self.0.fetch_add(data.len(), Ordering::Relaxed) + data.len();
        let data = Counted(data.into(), self.0.clone());
        (held <= most || data.0.len() <= FREE_READ_AHEAD).then(|| Bytes::from_owner(data))
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0.len(), Ordering::Relaxed);
    }
}

pub async fn read(mut body: Body, limits: Limits, ahead: &ReadAhead) -> Result<Buffered, Error> {
    let length = body.size_hint().exact();
    if length.is_some_and(|length| length > limits.max_bytes as u64) {
        return Ok(Buffered::Stream(body, Unbuffered::TooLarge));
    }
    let mut data = Vec::with_capacity(length.unwrap_or(0) as usize);
    let mut now = Instant::now();
    let (max_bytes, patience) = match length {
        Some(_) => (limits.max_bytes, None),
        None => (limits.max_bytes.min(limits.max_unsized), limits.patience),
    };
    let release = now + patience.unwrap_or(limits.timeout);
    let (trailers, why) = loop {
        let deadline = if patience.is_none() { now + limits.timeout } else { release };
        let frame = match timeout_at(deadline, body.frame()).await {
            Ok(Some(frame)) => frame.map_err(Error::CutShort)?,
            Ok(None) => return Ok(Buffered::Whole(data.into_boxed_slice().into())),
            Err(_) if patience.is_none() => return Err(Error::TimedOut),
            Err(_) => break (None, Unbuffered::Slow),
        };
        match frame.into_data() {
            Ok(chunk) => data.extend_from_slice(&chunk),
            Err(frame) => break (frame.into_trailers().ok(), Unbuffered::Trailers),
        }
        if data.len() > max_bytes {
            break (None, Unbuffered::TooLarge);
        }
        now = Instant::now();
        if patience.is_none() && now > release && !body.is_end_stream() {
            break (None, Unbuffered::Slow);
        }
    };
    Ok(match ahead.keep(data, READ_AHEAD_BODIES.saturating_mul(limits.max_bytes)) {
        Some(prefix) => Buffered::Stream(Body::prefixed(prefix, trailers, body), why),
        None => Buffered::NoRoom(why),
    })
}

#[cfg(test)]
mod tests {
    use futures_util::{StreamExt, stream};
    use http_body::Frame;
    use http_body_util::StreamBody;

    use super::*;
    use crate::http::header_map;

    const LIMITS: Limits = Limits {
        max_bytes: 8,
        max_unsized: 8,
        patience: Some(Duration::from_secs(1)),
        timeout: Duration::from_secs(30),
    };

    fn data(text: &'static str) -> Result<Frame<Bytes>, BoxError> {
        Ok(Frame::data(text.into()))
    }

    fn chunked(frames: Vec<Result<Frame<Bytes>, BoxError>>, gap_ms: u64) -> Body {
        Body::boxed(StreamBody::new(stream::iter(frames).then(move |frame| async move {
            tokio::time::sleep(Duration::from_millis(gap_ms)).await;
            frame
        })))
    }

    async fn streamed(body: Body) -> (http_body_util::Collected<Bytes>, Unbuffered) {
        let Buffered::Stream(body, why) = read(body, LIMITS, &ReadAhead::default()).await.unwrap() else {
            panic!("buffered")
        };
        (body.collect().await.unwrap(), why)
    }

    #[tokio::test(start_paused = true)]
    async fn a_body_at_the_limit_is_whole() {
        let whole =
            read(chunked(vec![data("1234"), data("5678")], 1), LIMITS, &ReadAhead::default()).await.unwrap();
        assert!(matches!(whole, Buffered::Whole(bytes) if bytes == "12345678"));
    }

    #[tokio::test(start_paused = true)]
    async fn large_and_slow_bodies_stream_with_nothing_lost() {
        let (all, why) = streamed(chunked(vec![data("12345"), data("6789"), data("0")], 1)).await;
        assert_eq!((all.to_bytes(), why), ("1234567890".into(), Unbuffered::TooLarge));
        let (all, why) = streamed(chunked(vec![data("1"), data("2"), data("3")], 600)).await;
        assert_eq!((all.to_bytes(), why), ("123".into(), Unbuffered::Slow));
    }

    #[test]
    fn bytes_that_were_read_ahead_count_until_they_are_dropped() {
        let ahead = ReadAhead::default();
        let keep = |bytes| ahead.keep(vec![0; bytes], 3 << 20);
        let first = keep(2 << 20).unwrap();
        assert!(keep(2 << 20).is_none());
        drop(first);
        let _all = keep(3 << 20).unwrap();
        assert!(keep(FREE_READ_AHEAD).is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn trailers_are_kept() {
        let (all, why) =
            streamed(chunked(vec![data("1"), Ok(Frame::trailers(header_map("sum: 1")))], 1)).await;
        assert_eq!((all.trailers(), why), (Some(&header_map("sum: 1")), Unbuffered::Trailers));
    }

    #[tokio::test(start_paused = true)]
    async fn a_broken_body_is_an_error() {
        let broken =
            read(chunked(vec![data("1"), Err("reset".into())], 1), LIMITS, &ReadAhead::default()).await;
        assert!(matches!(broken, Err(Error::CutShort(_))));
    }
}
