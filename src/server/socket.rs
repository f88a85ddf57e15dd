//! A client's stream, marking its [`Activity`] as bytes pass.

use std::cell::RefCell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};

use super::framing::Head;
use super::watch::Activity;
use crate::net::Stream;

/// Enough of HTTP/2's preface to tell it from any HTTP/1 request (RFC 9113 §3.4).
const PREFACE: &[u8] = b"PRI ";
/// Up to this size, a head and its body cost less to copy together than the kernel takes to gather them.
const SMALL: usize = 4096;
const LINGER: Duration = Duration::from_secs(2);

pub struct Socket<S> {
    stream: S,
    activity: Arc<Activity>,
    /// Read to find the protocol, and not yet handed on.
    peeked: Bytes,
    /// On HTTP/1, the first head since the last write.
    head: Option<Head>,
}

impl<S: Stream> Socket<S> {
    pub fn new(stream: S, activity: Arc<Activity>) -> Self {
        Self { stream, activity, peeked: Bytes::new(), head: None }
    }

    /// Waits for the client's first bytes. Until then the connection has none of hyper's buffers.
    pub async fn is_http2(&mut self) -> io::Result<bool> {
        let mut first = BytesMut::with_capacity(1024);
        while first.len() < PREFACE.len() && PREFACE.starts_with(&first) {
            if self.stream.read_buf(&mut first).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        self.peeked = first.freeze();
        self.head = (!self.peeked.starts_with(PREFACE)).then(Head::default);
        Ok(self.head.is_none())
    }

    /// Closes after `last_words`. Closing on unread data would reset the connection, and the client could lose
    /// the response that says why, so a client that is still sending is heard out for a moment (RFC 9112 §9.6).
    pub async fn close(mut self, last_words: &[u8], may_be_sending: bool) {
        let goodbye = async {
            self.stream.write_all(last_words).await?;
            // This fails if hyper has already done it.
            let _ = self.stream.shutdown().await;
            let mut discarded = vec![0; 8192];
            let has_more = futures_util::poll!(std::pin::pin!(self.stream.read(&mut discarded))).is_ready();
            while (has_more || may_be_sending) && self.stream.read(&mut discarded).await? > 0 {}
            io::Result::Ok(())
        };
        let _ = tokio::time::timeout(LINGER, goodbye).await;
    }

    #[inline]
    fn wrote(&mut self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if written.is_ready() {
            self.activity.progressed.store(true, Relaxed);
            // What was read after a `100 Continue` was a body, so this also forgets a head that has not ended.
            if let Some(head) = &mut self.head {
                *head = Head::default();
                self.activity.in_head.store(false, Relaxed);
            }
        }
        written
    }
}

impl<S: Stream> AsyncRead for Socket<S> {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let start = buf.filled().len();
        if this.peeked.is_empty() {
            ready!(Pin::new(&mut this.stream).poll_read(cx, buf))?;
        } else {
            buf.put_slice(&this.peeked.split_to(this.peeked.len().min(buf.remaining())));
        }
        if let Some(head) = this.head.as_mut().filter(|head| !head.has_ended()) {
            head.feed(&buf.filled()[start..]);
            this.activity.in_head.store(head.is_under_way(), Relaxed);
            this.activity.ambiguous.store(head.is_ambiguous(), Relaxed);
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream> AsyncWrite for Socket<S> {
    #[inline]
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write(cx, buf);
        self.wrote(written)
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        thread_local! {
            static JOINED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
        }
        if bufs.iter().map(|buf| buf.len()).sum::<usize>() <= SMALL {
            return JOINED.with_borrow_mut(|joined| {
                joined.clear();
                bufs.iter().for_each(|buf| joined.extend_from_slice(buf));
                self.poll_write(cx, joined)
            });
        }
        let written = Pin::new(&mut self.stream).poll_write_vectored(cx, bufs);
        self.wrote(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
