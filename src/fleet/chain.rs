//! The change stream in Redis: a chain of records, each of which names the one before it.
//!
//! A restore, a failover or `REPLICAOF` can take Redis back in time and so bring deleted tokens back. It takes the
//! head back with them, which both the leader and every reader notice.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{RedisResult, Script, Value};
use serde::{Deserialize, Serialize};

use super::CONTROL_TIMEOUT;
use super::keys::Keys;
use super::link::{Connection, Link};
use crate::cache::ShapeId;
use crate::feed::{Ask, Batch, Resume, Want};

/// The longest that followers go without a record, even while the WAL is stuck.
pub const KEEPALIVE: Duration = Duration::from_millis(100);
/// How long the chain outlives its last leader. Entries live no longer.
pub const LIFETIME: Duration = Duration::from_secs(7 * 86_400);

static APPEND: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/append.lua")));
pub const HEAD_SCRIPT: &str = include_str!("lua/head.lua");
static HEAD: LazyLock<Script> = LazyLock::new(|| Script::new(HEAD_SCRIPT));
static PUBLISH: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/publish.lua")));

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

/// Who leads for one term.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    pub term: u64,
    /// The running database that it follows.
    pub database: u64,
    /// Where it reached that database. See [`super::place`].
    pub place: Option<u64>,
    /// Keeps the fleet's entries, rate limits and traffic figures apart from those of any other with its name.
    pub scope: u64,
    /// The process that sends it the WAL.
    pub walsender: i32,
}

/// The chain as Redis has it.
pub struct Chain {
    pub head: Option<Head>,
    /// The stream's id for the head, and the plan and position there. Absent if Redis has lost them.
    pub state: Option<(String, Resume)>,
    /// Of the head's term.
    pub signature: Option<Signature>,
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
    type Bytes = Option<Vec<u8>>;
    let (head, id, position, plan, signature): (Bytes, Option<String>, Option<u64>, Bytes, Bytes) =
        HEAD.key(keys.control("head")).key(keys.control("state")).invoke_async(&mut redis).await?;
    let head = head.as_deref().and_then(Head::parse);
    let plan = plan.and_then(|plan| postcard::from_bytes(&plan).ok()).filter(|_| head.is_some());
    let state = id.zip(plan.zip(position).map(|(plan, position)| Resume { plan, position }));
    let signature = signature.and_then(|signature| postcard::from_bytes::<Signature>(&signature).ok());
    let signature = signature.filter(|signature| head.is_some_and(|head| head.term == signature.term));
    Ok(Chain { head, state, signature })
}

/// The head once it has moved on from `chain`, or `None` if it stands still for so long that there is no leader.
pub async fn next_head(link: &Link, keys: &Keys, chain: &Chain) -> RedisResult<Option<Head>> {
    for _ in 0..10 {
        tokio::time::sleep(KEEPALIVE).await;
        let head = link.run(CONTROL_TIMEOUT, |redis| read_head(redis, keys)).await?.head;
        if head != chain.head {
            return Ok(head);
        }
    }
    Ok(None)
}

/// Sends a message to the leader of `term`. Another leader may be another deployment's, and does not get it.
pub async fn publish(mut redis: Connection, keys: &Keys, term: u64, message: &Message) -> RedisResult<()> {
    let mut call = PUBLISH.key(["head", "probe"].map(|name| keys.control(name)).as_slice());
    call.arg(term).arg(keys.channel("leader")).arg(encode(message)).invoke_async(&mut redis).await
}

/// Appends a record and deletes its tokens. False if the chain no longer ends at `after`.
///
/// `length` is given the record's size, and says how many records to keep.
pub async fn append(
    mut redis: Connection,
    keys: &Keys,
    after: Option<Head>,
    head: Head,
    record: &Record,
    signature: &Signature,
    length: impl FnOnce(usize) -> usize,
) -> RedisResult<bool> {
    let mut call = APPEND.key(["head", "state", "stream"].map(|name| keys.control(name)).as_slice());
    for tag in &record.batch.tags {
        call.key(keys.token(*tag));
    }
    let encoded = encode(record);
    let length = length(encoded.len());
    call.arg(Head::text(after)).arg(Head::text(Some(head))).arg(encoded).arg(record.batch.position);
    call.arg(record.batch.plan.as_ref().map_or_default(encode)).arg(length).arg(LIFETIME.as_millis() as u64);
    call.arg(encode(signature)).invoke_async(&mut redis).await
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
