//! Finding what has been invalidated in Redis, so that dead entries do not keep live ones out of the budget.
//!
//! An invalidation deletes one token, and cannot name the entries that held it. So the leader goes through the index
//! afterwards. As Redis does with expired keys, it goes slowly while it finds little, and at full speed otherwise.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;
use std::time::Duration;

use futures_util::future::try_join_all;
use redis::{RedisResult, Script};

use super::link::Connection;
use super::lock::{HANDOVER, UNCLAIMED_TOKEN};
use super::packed::{Packed, TokenValue};
use super::{Fleet, Store};
use crate::cache::Tag;
use crate::clock::{Moment, Pace};
use crate::guard::Filter;

/// Keys that one step looks at, and the bytes that it first reads of each.
const STEP: usize = 128;
const FIRST_READ: usize = 512;
/// Between steps that find little.
const STEP_INTERVAL: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(20);
const REST: Duration = Duration::from_secs(1);
/// An entry that was on its way to Redis may reach the index this long after its invalidation, so one more sweep follows.
const LATE_STORE: Duration = Duration::from_secs(2);
/// The tags of dead entries that one sweep remembers. The tokens of any more are left to expire.
const MAX_DEAD_TAGS: usize = 500_000;

static RETIRE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/retire.lua")));

type Needs = Vec<(Tag, Option<TokenValue>)>;

pub async fn sweep_forever(fleet: &Fleet) {
    let (pace, mut swept_after, mut again_at) = (Pace::new(STEP_INTERVAL, 16), None, Moment::NEVER);
    loop {
        tokio::time::sleep(POLL).await;
        let (began, invalidations) = (Moment::now(), Some(fleet.feed.report(|report| report.invalidations)));
        let can_sweep = fleet.report(|report| report.leading) && fleet.store.gate.health().0.is_none();
        if can_sweep && swept_after == invalidations && began < again_at {
            continue;
        }
        if can_sweep && fleet.recorded().await && Sweep::run(&fleet.store, &pace).await.is_some() {
            again_at = if swept_after == invalidations { Moment::NEVER } else { began + LATE_STORE };
            swept_after = invalidations;
        } else {
            swept_after = None;
            tokio::time::sleep(REST).await;
        }
    }
}

/// One pass through the index.
struct Sweep<'a> {
    store: &'a Store,
    /// The tags of live entries. A false positive only leaves a token to expire.
    needed: Filter,
    /// The entries that were retired.
    dead: Vec<(String, Needs)>,
    dead_tags: usize,
}

impl<'a> Sweep<'a> {
    /// `None` if Redis failed.
    async fn run(store: &'a Store, pace: &Pace) -> Option<()> {
        let held = store.gate.eventually(|redis| store.held(redis)).await?;
        let needed = Filter::new(held / 1024, 16).ok()?;
        let (mut sweep, mut cursor) = (Self { store, needed, dead: vec![], dead_tags: 0 }, 0);
        loop {
            let (next, found_much) = store.gate.eventually(|redis| sweep.step(redis, cursor)).await?;
            if next == 0 {
                break;
            }
            cursor = next;
            if !found_much {
                pace.step().await;
            }
        }
        for entries in std::mem::take(&mut sweep.dead).chunks(STEP) {
            store.gate.eventually(|redis| sweep.let_tokens_go(redis, entries)).await?;
        }
        pace.step().await;
        Some(())
    }

    /// Retires the invalidated entries and deleted tokens in one part of the index. Returns where to go on, and
    /// whether they were many.
    async fn step(&mut self, mut redis: Connection, cursor: u64) -> RedisResult<(u64, bool)> {
        let (keys, mut scan) = (&self.store.keys, redis::cmd("ZSCAN"));
        scan.arg(keys.control("index")).arg(cursor).arg("COUNT").arg(STEP);
        let (cursor, members): (u64, Vec<(String, String)>) = scan.query_async(&mut redis).await?;
        let (entries, mut gone): (Vec<_>, Vec<_>) = members.iter().partition(|(key, _)| key.ends_with('}'));
        let needs = try_join_all(entries.iter().map(|(key, _)| needs_of(redis.clone(), key))).await?;

        let needed = needs.iter().flatten().map(|(tag, _)| keys.token(*tag));
        let names: BTreeSet<String> = needed.chain(gone.iter().map(|(key, _)| key.clone())).collect();
        let mut get = redis::cmd("MGET");
        // The index is no string and reads as nil. It keeps the list from being empty.
        let values: Vec<Option<TokenValue>> =
            get.arg(&names).arg(keys.control("index")).query_async(&mut redis).await?;
        let tokens: HashMap<_, _> =
            names.iter().zip(values).filter_map(|(name, it)| Some((name, it?))).collect();
        gone.retain(|(key, _)| !tokens.contains_key(key));

        let holds = |(tag, value): &(Tag, Option<TokenValue>)| {
            value.is_some_and(|value| tokens.get(&keys.token(*tag)) == Some(&value))
        };
        for (entry, needs) in entries.into_iter().zip(needs) {
            if !needs.is_empty() && needs.iter().all(holds) {
                needs.iter().for_each(|(tag, _)| self.needed.insert(*tag));
                continue;
            }
            gone.push(entry);
            self.dead_tags += needs.len();
            if self.dead_tags <= MAX_DEAD_TAGS {
                self.dead.push((entry.0.clone(), needs));
            }
        }
        // Others may be waiting for an entry that was invalidated just now, so it is not deleted at once.
        let retired = self.retire(redis, HANDOVER, &gone, BTreeSet::new()).await?;
        Ok((cursor, retired * 8 > members.len()))
    }

    /// Gives the tokens that only dead entries held the short life of new ones, which a fill extends if it uses them.
    async fn let_tokens_go(&mut self, redis: Connection, dead: &[(String, Needs)]) -> RedisResult<()> {
        // An entry that has been filled again since shares most of its tokens with the dead one.
        let latest = try_join_all(dead.iter().map(|(key, _)| needs_of(redis.clone(), key))).await?;
        let refilled = dead.iter().zip(&latest).filter(|((_, old), new)| old != *new);
        refilled.flat_map(|(_, new)| new).for_each(|(tag, _)| self.needed.insert(*tag));
        let tags = dead.iter().flat_map(|(_, needs)| needs).map(|(tag, _)| *tag);
        let unused = tags.filter(|tag| self.needed.lacks(*tag)).map(|tag| self.store.keys.token(tag));
        self.retire(redis, UNCLAIMED_TOKEN, &[], unused.collect()).await.map(drop)
    }

    async fn retire(
        &self,
        mut redis: Connection,
        life: Duration,
        members: &[&(String, String)],
        tokens: BTreeSet<String>,
    ) -> RedisResult<usize> {
        if members.is_empty() && tokens.is_empty() {
            return Ok(0);
        }
        let mut call = RETIRE.key(self.store.keys.control("index"));
        call.key(tokens).arg(life.as_secs()).arg(members).invoke_async(&mut redis).await
    }
}

/// The tokens that an entry needs, read without its body. It has none if it is gone or damaged.
async fn needs_of(mut redis: Connection, entry: &str) -> RedisResult<Needs> {
    let read = |length: usize| redis::cmd("GETRANGE").arg(entry).arg(0).arg(length).take();
    let mut start: Vec<u8> = read(FIRST_READ).query_async(&mut redis).await?;
    if let Some(length) = Packed::length_with_tokens(&start).filter(|length| *length > FIRST_READ) {
        start = read(length).query_async(&mut redis).await?;
    }
    Ok(Packed::tokens_in(&start).unwrap_or_default())
}
