//! A connection to Postgres, as whole messages of its protocol.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use postgres_protocol::message::backend::Header;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::postgres::Problem;

/// A tag and a length.
const HEADER: usize = 5;
const READ_SIZE: usize = 64 * 1024;

pub trait Socket: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Socket for T {}

/// One message from the server, as it was sent.
#[derive(Clone)]
pub struct Frame(Bytes);

impl Frame {
    pub fn tag(&self) -> u8 {
        self.0[0]
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn into_body(mut self) -> Bytes {
        self.0.advance(HEADER);
        self.0
    }

    /// The body of a message that is a list of texts.
    pub fn texts(&self) -> impl Iterator<Item = &[u8]> {
        self.0[HEADER..].split(|byte| *byte == 0)
    }

    /// What an `ErrorResponse` says.
    pub fn problem(&self) -> Problem {
        let field =
            |kind| self.texts().find_map(|text| text.strip_prefix(&[kind])).map(String::from_utf8_lossy);
        let (code, message) = (field(b'C').unwrap_or_default(), field(b'M').unwrap_or_default());
        // Postgres names the routine that raised each error. PgBouncer names none, and has one code for all of its own.
        if code == Problem::PROTOCOL_VIOLATION && field(b'R').is_none() {
            return Problem::Pooler(message.into());
        }
        Problem::refused(&code, &message)
    }
}

pub struct Wire {
    socket: Box<dyn Socket>,
    received: BytesMut,
    /// The longest message that is taken.
    pub(super) limit: usize,
}

impl Wire {
    pub(super) fn new(socket: Box<dyn Socket>, limit: usize) -> Self {
        Self { socket, received: BytesMut::new(), limit }
    }

    /// Sends what `encode` writes.
    pub async fn send(&mut self, encode: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> io::Result<()> {
        let mut messages = BytesMut::new();
        encode(&mut messages)?;
        self.socket.write_all(&messages).await?;
        self.socket.flush().await
    }

    /// Loses nothing if it is cancelled.
    pub async fn receive(&mut self) -> io::Result<Frame> {
        loop {
            match self.buffered()? {
                Some(frame) => return Ok(frame),
                None => self.fill().await?,
            }
        }
    }

    /// The next message, if all of it has been read from the socket.
    pub fn buffered(&mut self) -> io::Result<Option<Frame>> {
        let Some(header) = Header::parse(&self.received)? else { return Ok(None) };
        let length = header.len() as usize + 1;
        if length > self.limit {
            return Err(unexpected());
        }
        if self.received.len() < length {
            self.received.reserve(length - self.received.len());
            return Ok(None);
        }
        let frame = Frame(self.received.split_to(length).freeze());
        // One row can be a gigabyte, which the buffer would otherwise keep.
        if length > 16 * READ_SIZE {
            self.received = self.received[..].into();
        }
        Ok(Some(frame))
    }

    /// Reads from the socket once. Loses nothing if it is cancelled.
    pub async fn fill(&mut self) -> io::Result<()> {
        if self.received.capacity() == self.received.len() {
            self.received.reserve(READ_SIZE);
        }
        match self.socket.read_buf(&mut self.received).await? {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection")),
            _ => Ok(()),
        }
    }

    /// Runs a simple query, and counts its rows.
    pub async fn query(&mut self, sql: &str) -> Result<usize, Problem> {
        self.send(|out| frontend::query(sql, out)).await?;
        let mut rows = Ok(0);
        loop {
            // No `ReadyForQuery` follows a fatal error.
            let frame = match self.receive().await {
                Ok(frame) => frame,
                Err(error) => return rows.and(Err(error.into())),
            };
            match frame.tag() {
                b'D' => rows = rows.map(|rows| rows + 1),
                b'E' => rows = Err(frame.problem()),
                b'Z' => return rows,
                _ => {}
            }
        }
    }

    /// Says goodbye, since Postgres may log a connection that ends without it.
    pub async fn close(mut self) {
        let goodbye = |out: &mut BytesMut| {
            frontend::terminate(out);
            Ok(())
        };
        let _ = self.send(goodbye).await;
    }

    /// The socket, and what has been read from it but not received.
    pub fn into_parts(self) -> (Box<dyn Socket>, Bytes) {
        (self.socket, self.received.freeze())
    }
}

pub fn unexpected() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the server's answer is not in Postgres's protocol")
}
