//! A logical replication connection. It has no task of its own, and sends nothing that its owner does not ask for.

use std::io;
use std::time::{Duration, SystemTime};

use bytes::{Buf, BufMut, Bytes, TryGetError};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::message::frontend;

use super::wire::Wire;
use crate::postgres::{Lsn, Problem};

/// 1 January 2000, from which Postgres counts time.
const POSTGRES_EPOCH: Duration = Duration::from_secs(946_684_800);

pub enum Event {
    Begin {
        xid: u32,
        /// Where its commit record starts.
        commit: Lsn,
    },
    Commit {
        end: Lsn,
    },
    /// One that `pg_logical_emit_message` wrote.
    Message,
    /// Any other message of pgoutput.
    Data(Bytes),
    KeepAlive {
        sent: Lsn,
        wants_status: bool,
    },
}

/// It is cut when dropped: a polite stop would wait for a server that may be frozen.
pub struct Replication {
    wire: Wire,
    slot: String,
    publication: String,
}

impl Replication {
    pub(super) fn new(wire: Wire, slot: &str, publication: &str) -> Self {
        Self { wire, slot: slot.into(), publication: publication.into() }
    }

    /// Runs a command of the replication protocol, before the stream starts.
    pub async fn command(&mut self, command: &str) -> Result<(), Problem> {
        self.wire.query(command).await.map(drop)
    }

    /// Starts the stream at the slot's confirmed position. `options` are pgoutput's, such as `proto_version '1'`.
    pub async fn start(&mut self, options: &str) -> Result<(), Problem> {
        let (slot, names) =
            (escape_identifier(&self.slot), escape_literal(&escape_identifier(&self.publication)));
        let command =
            format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 (publication_names {names}, {options})");
        self.wire.send(|out| frontend::query(&command, out)).await.map_err(broken)?;
        loop {
            let frame = self.wire.receive().await.map_err(broken)?;
            match frame.tag() {
                b'W' => return Ok(()),
                b'E' => return Err(frame.problem()),
                _ => {}
            }
        }
    }

    /// The next of the events that [`fill`](Self::fill) has read.
    pub fn buffered(&mut self) -> Result<Option<Event>, Problem> {
        while let Some(frame) = self.wire.buffered().map_err(broken)? {
            match frame.tag() {
                b'd' => {
                    let event = event(frame.into_body()).ok().flatten();
                    return event.map(Some).ok_or_else(|| broken(super::wire::unexpected()));
                }
                b'E' => return Err(frame.problem().in_stream()),
                b'c' | b'C' => return Err(Problem::Stream("Postgres closed it".into())),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Waits for more of the stream. Loses nothing if it is cancelled.
    pub async fn fill(&mut self) -> Result<(), Problem> {
        self.wire.fill().await.map_err(broken)
    }

    /// Lets the slot give up the WAL before `position`. Postgres ends a stream that has not done so for `wal_sender_timeout`.
    ///
    /// The position is taken back at once by a zero, which means "unknown" and leaves the slot as it is. Postgres never
    /// chooses a client whose position is unknown as a synchronous standby.
    pub async fn confirm(&mut self, position: Lsn) -> Result<(), Problem> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(POSTGRES_EPOCH);
        let updates = [position, 0].map(|flushed| {
            let (mut update, written, applied) = (vec![b'r'], 0, 0);
            [written, flushed, applied, now.as_micros() as u64]
                .into_iter()
                .for_each(|field| update.put_u64(field));
            // No reply is asked for.
            update.put_u8(0);
            update
        });
        let sent = self.wire.send(|out| {
            updates.iter().try_for_each(|update| frontend::CopyData::new(&update[..]).map(|it| it.write(out)))
        });
        sent.await.map_err(broken)
    }
}

fn event(mut data: Bytes) -> Result<Option<Event>, TryGetError> {
    let (kind, position, _) = (data.try_get_u8()?, data.try_get_u64()?, data.try_get_u64()?);
    match kind {
        b'k' => return Ok(Some(Event::KeepAlive { sent: position, wants_status: data.try_get_u8()? != 0 })),
        b'w' => drop(data.try_get_u64()?),
        _ => return Ok(None),
    }
    let mut fields = &data[..];
    Ok(Some(match fields.try_get_u8()? {
        b'B' => {
            let (commit, _time, xid) = (fields.try_get_u64()?, fields.try_get_u64()?, fields.try_get_u32()?);
            Event::Begin { xid, commit }
        }
        b'C' => {
            let (_flags, _start, end) = (fields.try_get_u8()?, fields.try_get_u64()?, fields.try_get_u64()?);
            Event::Commit { end }
        }
        b'M' => Event::Message,
        _ => Event::Data(data),
    }))
}

fn broken(error: io::Error) -> Problem {
    Problem::Stream(error.to_string())
}
