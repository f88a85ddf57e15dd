//! The fill lock, and storing what was fetched under it.
//!
//! The lock only saves work. An entry is valid by its tokens, so a lock lost in a failover does no harm.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use dashmap::DashMap;
use redis::{RedisResult, Script};
use tokio::sync::oneshot;

use super::chain::LIFETIME;
use super::index::Addition;
use super::keys::Keys;
use super::link::Connection;
use super::packed::{Clocks, Packed, TokenValue};
use super::{Found, Store};
use crate::cache::{Entry, Fence, Tag};
use crate::clock::Moment;

/// How long a dead holder keeps others waiting. A live one renews it.
const LEASE: Duration = Duration::from_secs(1);
/// A waiter looks again this often, in case the holder has died or its message was lost.
const RECHECK: Duration = Duration::from_millis(200);
/// How long a holder that had nothing to store says so, to those who waited for it.
const NOTHING_STORED: Duration = RECHECK.saturating_mul(3);
/// How long a result that cannot be reused is kept for those who already wait for it.
pub const HANDOVER: Duration = Duration::from_secs(2);
/// How long a token lasts unless an entry comes to rely on it.
pub const UNCLAIMED_TOKEN: Duration = Duration::from_secs(45);

static LOCK: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/lock.lua")));
static RENEW: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/renew.lua")));
static RELEASE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/release.lua")));
static TOKENS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("lua/tokens.lua")));

/// Flights that wait for another instance, by the entry's name. An instance has one flight per key.
#[derive(Default)]
pub struct Waiters(DashMap<Vec<u8>, oneshot::Sender<()>>);

impl Waiters {
    pub fn wake(&self, name: &[u8]) {
        self.0.remove(name);
    }
}

pub enum Attempt {
    Won(Claim),
    /// Another instance has stored something, or may have by now. Read again.
    LookAgain,
    /// Redis does not answer or has no room, or the holder had nothing to store. Fetch without the lock.
    Alone,
}

/// The lock, held. Dropping it leaves the fetch to the next instance that wins the lock.
pub struct Claim(oneshot::Sender<Option<Arc<Entry>>>);

impl Claim {
    /// Stores what was fetched, in the background. With nothing to store, those who wait fetch for themselves.
    pub fn finish(self, entry: Option<Arc<Entry>>) {
        let _ = self.0.send(entry);
    }
}

struct Holder {
    store: Arc<Store>,
    name: String,
    owner: [u8; 8],
    clocks: Clocks,
    /// As they were before the fill.
    tokens: Vec<(Tag, Option<TokenValue>)>,
}

pub fn millis(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

impl Store {
    /// Takes the lock on what was `found` wanting and notes the fence's tokens in Redis, or waits for the holder.
    pub async fn lock(self: &Arc<Self>, found: &Found, fence: &Fence) -> Attempt {
        if self.budget().is_some_and(|budget| !budget.has_room()) {
            return Attempt::Alone;
        }
        let (name, owner) = (&found.name, fastrand::u64(..).to_le_bytes());
        // Listening starts first, or the holder's message could slip by.
        let (waker, woken) = oneshot::channel();
        self.waiters.0.insert(name.clone().into_bytes(), waker);
        let tags: Vec<Tag> = fence.tokens.iter().map(|token| token.tag()).collect();
        let attempt = self.gate.quickly_since(found.since, async |mut redis: Connection| {
            let mut lock = LOCK.key(name);
            lock.key(Keys::lock(name)).arg(&found.id).arg(&owner).arg(millis(LEASE));
            let tokens = self.make_tokens(redis.clone(), &tags);
            tokio::try_join!(biased; lock.invoke_async::<String>(&mut redis), tokens)
        });
        let attempt = match attempt.await {
            None => {
                // The command may yet win, and others would wait out the lease of a lock that nobody holds.
                let (store, name) = (self.clone(), name.clone());
                tokio::spawn(async move {
                    store.release(&name, owner, &[], Duration::ZERO, Duration::ZERO).await
                });
                Attempt::Alone
            }
            Some((outcome, _)) if outcome == "alone" => Attempt::Alone,
            Some((outcome, (clocks, tokens))) if outcome == "won" => {
                let (claim, result) = oneshot::channel();
                tokio::spawn(
                    Holder { store: self.clone(), name: name.clone(), owner, clocks, tokens }.hold(result),
                );
                Attempt::Won(Claim(claim))
            }
            Some((outcome, _)) => {
                if outcome == "busy" {
                    let _ = tokio::time::timeout(RECHECK, woken).await;
                }
                Attempt::LookAgain
            }
        };
        self.waiters.wake(name.as_bytes());
        attempt
    }

    /// Says whether the lock was still `owner`'s. If `entry` is not stored, waiters are told so for `notice`.
    async fn release(
        &self,
        name: &str,
        owner: [u8; 8],
        entry: &[u8],
        ttl: Duration,
        notice: Duration,
    ) -> bool {
        let mut release = RELEASE.key(name);
        release.key(Keys::lock(name)).arg(&owner).arg(self.keys.channel("filled"));
        release.arg(entry).arg(millis(ttl)).arg(millis(notice));
        self.gate.eventually(async |mut redis| release.invoke_async(&mut redis).await).await == Some(true)
    }

    async fn make_tokens(
        &self,
        mut redis: Connection,
        tags: &[Tag],
    ) -> RedisResult<(Clocks, Vec<(Tag, Option<TokenValue>)>)> {
        let mut call = TOKENS.arg(&fastrand::u64(..).to_le_bytes());
        call.arg(millis(UNCLAIMED_TOKEN))
            .key(tags.iter().map(|tag| self.keys.token(*tag)).collect::<Vec<_>>());
        let (time, values): ((u64, u64), Vec<Vec<u8>>) = call.invoke_async(&mut redis).await?;
        let tokens = tags.iter().zip(values).map(|(tag, value)| (*tag, value.try_into().ok())).collect();
        Ok((Clocks::new(Moment::now(), time), tokens))
    }
}

impl Holder {
    /// Renews the lease until the fill has ended and its result may be written. Then stores it and releases the lock.
    async fn hold(mut self, result: oneshot::Receiver<Option<Arc<Entry>>>) {
        let (store, name, owner) = (self.store.clone(), self.name.clone(), self.owner);
        let prepare = async {
            let Ok(entry) = result.await else { return (None, Duration::ZERO) };
            let Some(entry) = entry.filter(|entry| entry.response.body().len() <= store.max_body) else {
                return (None, NOTHING_STORED);
            };
            let (bytes, ttl) = self.pack(&entry).await;
            let permit = tokio::time::timeout(LEASE, store.permit_to_write(bytes.len())).await;
            (permit.ok().flatten().map(|permit| (bytes, ttl, permit)), NOTHING_STORED)
        };
        let renew = async {
            loop {
                tokio::time::sleep(LEASE / 4).await;
                let mut renew = RENEW.key(Keys::lock(&name));
                renew.arg(&owner).arg(millis(LEASE));
                store.gate.eventually(async |mut redis| renew.invoke_async::<()>(&mut redis).await).await;
            }
        };
        let (write, notice) = tokio::select! {
            biased;
            prepared = prepare => prepared,
            never = renew => never,
        };
        let (bytes, ttl) = write.as_ref().map_or_default(|(bytes, ttl, _)| (bytes.as_slice(), *ttl));
        let is_stored = store.release(&name, owner, bytes, ttl, notice).await && write.is_some();
        // The tokens take room even if the entry does not.
        let entry = is_stored.then_some((name.as_str(), bytes.len(), ttl));
        store.account(Addition { entry, tags: self.tokens.iter().map(|(tag, _)| *tag).collect() }).await;
    }

    async fn pack(&mut self, entry: &Entry) -> (Vec<u8>, Duration) {
        let late: Vec<Tag> =
            entry.fence.tokens.iter().map(|token| token.tag()).skip(self.tokens.len()).collect();
        if !late.is_empty() {
            // These tags came from the response, so Redis may have deleted their tokens before they were made. Any
            // such change has reached the entry's own tokens once a barrier has passed.
            let made = self.store.gate.eventually(|redis| self.store.make_tokens(redis, &late)).await;
            let checked =
                self.store.feed.barriers.wait(Moment::now()).await && !entry.fence.basis.has_lapsed();
            let unknown = || late.iter().map(|tag| (*tag, None)).collect();
            self.tokens.extend(made.filter(|_| checked).map_or_else(unknown, |(_, tokens)| tokens));
        }
        let overtaken = !entry.fence.is_intact() || self.tokens.iter().any(|(_, value)| value.is_none());
        if overtaken {
            self.tokens.iter_mut().for_each(|(_, value)| *value = None);
        }
        let life = entry.life;
        let times = [entry.fence.as_of, life.born, life.fresh_until, life.grace_until, life.backup_until];
        let packed = Packed {
            generation: entry.fence.basis.generation(),
            tokens: self.tokens.clone(),
            times: times.map(|moment| self.clocks.to_redis(moment)),
            selector: entry.variant.as_ref().map(|variant| variant.selector.clone()),
            must_revalidate: entry.must_revalidate,
            response: entry.response.clone(),
        };
        // A flood of missing keys should not stay for the length of a backup.
        let end =
            if entry.response.status().is_client_error() { life.grace_until } else { life.backup_until };
        let ttl = if overtaken { HANDOVER } else { end.since(Moment::now()).clamp(HANDOVER, LIFETIME) };
        (packed.encode(), ttl)
    }
}
