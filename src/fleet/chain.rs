//! The change stream in Redis: a chain of records, each of which names the one before it.
//!
//! A restore, a failover or `REPLICAOF` can take Redis back in time and so bring deleted tokens back. It takes the
//! head back with them, which both the leader and every reader notice.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{RedisResult, Script, Value};
use serde::{Deserialize, Serialize};

use super::keys::Keys;
use super::link::Connection;
use crate::cache::ShapeId;
use crate::feed::{Ask, Batch, Resume, Want};

/// The longest that followers go without a record, even while the WAL is stuck.
pub const KEEPALIVE: Duration = Duration::from_millis(100);
/// Records kept. A follower that falls further behind starts a new epoch.
const LENGTH: usize = 4096;
/// How long the chain outlives its last leader. Entries live no longer.
pub const LIFETIME: Duration = Duration::from_secs(7 * 86_400);

static APPEND: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/append.lua")));
static HEAD: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/head.lua")));

/// A place in the chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    /// A random name for one leader's session.
    pub term: u64,
    pub count: u64,
}

impl Head {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (term, count) = str::from_utf8(bytes).ok()?.split_once(':')?;
        Some(Self { term: term.parse().ok()?, count: count.parse().ok()? })
    }

    fn text(head: Option<Self>) -> String {
        head.map_or_default(|head| format!("{}:{}", head.term, head.count))
    }

    /// Whether a Redis at this head has done every delete up to `other`.
    pub fn includes(self, other: Self) -> bool {
        self.term == other.term && self.count >= other.count
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub batch: Batch,
    /// A guard's filter as it was just after this batch.
    pub offer: Option<Offer>,
    /// The leader is shutting down, so there is no need to wait for its silence.
    pub farewell: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub shape: ShapeId,
    pub build: u64,
    /// Heads each part, so that parts of different offers are never joined.
    pub id: u64,
    pub parts: usize,
}

/// What instances publish to the leader.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    Ask(Ask),
    Wants(Vec<Want>),
    /// `held` is the build of a filter that the sender has, and that has worn out.
    NeedFilter {
        shape: ShapeId,
        held: Option<u64>,
    },
}

/// The chain as Redis has it.
pub struct Chain {
    pub head: Option<Head>,
    /// The stream's id for the head, and the plan and position there. Absent if Redis has lost them.
    pub state: Option<(String, Resume)>,
}

/// A record as a follower reads it. Whatever does not parse is `None`, and breaks the chain.
pub struct Item {
    pub id: String,
    pub after: Option<Head>,
    pub head: Option<Head>,
    pub record: Option<Record>,
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

pub async fn read_head(mut redis: Connection, keys: &Keys) -> RedisResult<Chain> {
    type Reply = (Option<Vec<u8>>, Option<String>, Option<u64>, Option<Vec<u8>>);
    let (head, id, position, plan): Reply =
        HEAD.key(keys.control("head")).key(keys.control("state")).invoke_async(&mut redis).await?;
    let head = head.as_deref().and_then(Head::parse);
    let plan = plan.and_then(|plan| postcard::from_bytes(&plan).ok()).filter(|_| head.is_some());
    Ok(Chain { head, state: id.zip(plan.zip(position).map(|(plan, position)| Resume { plan, position })) })
}

/// Appends a record and deletes its tokens. False if the chain no longer ends at `after`.
pub async fn append(
    mut redis: Connection,
    keys: &Keys,
    after: Option<Head>,
    head: Head,
    record: &Record,
) -> RedisResult<bool> {
    let mut call = APPEND.key(["head", "state", "stream"].map(|name| keys.control(name)).as_slice());
    for tag in &record.batch.tags {
        call.key(keys.token(*tag));
    }
    call.arg(Head::text(after)).arg(Head::text(Some(head))).arg(encode(record)).arg(record.batch.position);
    call.arg(record.batch.plan.as_ref().map_or_default(encode)).arg(LENGTH).arg(LIFETIME.as_millis() as u64);
    call.invoke_async(&mut redis).await
}

/// The records after the one with this id, waiting up to `wait` for the first.
pub async fn read_after(
    mut redis: Connection,
    keys: &Keys,
    id: &str,
    wait: Duration,
) -> RedisResult<Vec<Item>> {
    let mut read = redis::cmd("XREAD");
    read.arg("COUNT")
        .arg(64)
        .arg("BLOCK")
        .arg(wait.as_millis() as u64)
        .arg("STREAMS")
        .arg(keys.control("stream"))
        .arg(id);
    let Value::Map(mut streams) = read.query_async(&mut redis).await? else { return Ok(vec![]) };
    let entries = streams.pop().map_or(Value::Nil, |(_, entries)| entries);
    let item = |entry| {
        let (id, fields): (String, Vec<Vec<u8>>) = redis::from_redis_value(entry)?;
        let head = |index: usize| Head::parse(fields.get(index)?);
        let record = fields.get(5).and_then(|record| postcard::from_bytes(record).ok());
        Ok(Item { id, after: head(1), head: head(3), record })
    };
    entries.into_sequence().unwrap_or_default().into_iter().map(item).collect()
}
