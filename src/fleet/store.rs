//! The shared tier: reading an entry from Redis, and deciding how far it can be believed.

use std::sync::Arc;

use parking_lot::Mutex;
use redis::{Cmd, Pipeline, RedisResult};
use tokio::sync::{Semaphore, watch};

use super::budget::{Budget, Space};
use super::chain::Head;
use super::index::WRITE_PERMITS;
use super::keys::Keys;
use super::link::{Address, Connection, Link};
use super::lock::Waiters;
use super::packed::{Clocks, Packed, TokenValue};
use super::{Gate, Standing};
use crate::cache::{Basis, Entry, Fence, Life, Tag, Token, Variant};
use crate::clock::Moment;
use crate::config;
use crate::feed::Feed;
use crate::http::vary::Vary;

pub struct Store {
    pub gate: Gate,
    pub(super) keys: Keys,
    pub(super) feed: Arc<Feed>,
    pub(super) waiters: Arc<Waiters>,
    pub(super) max_body: usize,
    /// `redis.memory`.
    pub(super) memory: Option<u64>,
    /// `None` until Redis has been asked what room it has.
    pub(super) budget: watch::Sender<Option<Budget>>,
    pub(super) writes: Semaphore,
    /// Hears of other instances' fills. Redis cuts off a subscriber with 32 MB of replies to read, so no entry is
    /// read through it.
    pub(super) subscriber: Link,
    standing: Arc<Mutex<Standing>>,
}

/// What Redis held under a key.
pub struct Found {
    /// It may be expired, overtaken or not to be trusted: judge it like any other.
    pub entry: Option<Entry>,
    pub(super) name: String,
    /// Tells whether it has been replaced since.
    pub(super) id: Vec<u8>,
    pub(super) since: Moment,
}

/// The head of the chain, and the tokens that went with it.
struct Tokens {
    head: Option<Head>,
    values: Vec<(Tag, TokenValue)>,
    time: (u64, u64),
}

impl Tokens {
    fn new(tags: &[Tag], head_and_values: Vec<Option<Vec<u8>>>, time: (u64, u64)) -> Self {
        let mut values = head_and_values.into_iter();
        let head = values.next().flatten().and_then(|head| Head::parse(&head));
        let values = tags.iter().zip(values).filter_map(|(tag, value)| Some((*tag, value?.try_into().ok()?)));
        let mut values: Vec<_> = values.collect();
        values.sort_unstable();
        Self { head, values, time }
    }
}

impl Store {
    pub(super) fn new(
        redis: &config::Redis,
        address: &Arc<Address>,
        keys: Keys,
        feed: Arc<Feed>,
        standing: Arc<Mutex<Standing>>,
    ) -> Self {
        let waiters = Arc::new(Waiters::default());
        let to_wake = waiters.clone();
        Self {
            gate: Gate::new(Link::new(address), redis.timeout),
            subscriber: Link::new(address).listening(keys.channel("filled"), move |name| to_wake.wake(&name)),
            max_body: redis.max_body as usize,
            memory: redis.memory,
            budget: watch::Sender::new(None),
            writes: Semaphore::new(WRITE_PERMITS as usize),
            keys,
            feed,
            waiters,
            standing,
        }
    }

    pub(super) fn budget(&self) -> Option<Budget> {
        *self.budget.borrow()
    }

    /// See [`Budget::transit`].
    pub(super) fn transit_budget(&self) -> u64 {
        self.budget().unwrap_or_else(|| Budget::new(self.memory, Space::Unknown, 0)).transit
    }

    /// Shares entries, rate limits and traffic figures with the instances that have the same scope.
    pub(super) fn enter(&self, scope: u64) {
        self.keys.set_scope(Some(scope));
        self.gate.admit(true);
    }

    pub(super) fn leave(&self) {
        self.gate.admit(false);
        self.keys.set_scope(None);
    }

    /// Reads an entry and its tokens, in one round trip unless it has tags that the request does not give.
    /// `None` if Redis cannot be used, by a request that has been held up since `since`.
    pub async fn read(&self, key: &[u8], fence: &Fence, since: Moment) -> Option<Found> {
        let name = self.keys.hashed("e", key);
        // A batch that was applied here before this point is in `standing`, and a later one reaches the new entry's
        // tokens or the record of recent invalidations.
        let asked = Moment::now();
        let standing = *self.standing.lock();
        let tags: Vec<Tag> = fence.tokens.iter().map(|token| token.tag()).collect();
        let read = async |mut redis: Connection| {
            let (bytes, mut tokens) = self.entry_and_tokens(&mut redis, &name, &tags).await?;
            let bytes = bytes.unwrap_or_default();
            let packed = Packed::decode(&bytes);
            let own_tags = || packed.iter().flat_map(|packed| &packed.tokens).map(|(tag, _)| *tag);
            if own_tags().any(|tag| !tags.contains(&tag)) {
                tokens = self.tokens(&mut redis, &own_tags().collect::<Vec<_>>()).await?;
            }
            Ok((bytes[..bytes.len().min(8)].to_vec(), packed, tokens))
        };
        let (id, packed, tokens) = self.gate.quickly_since(since, read).await?;
        let entry = packed.map(|packed| self.judge(packed, &tokens, fence, standing, asked));
        Some(Found { entry, name, id, since })
    }

    async fn entry_and_tokens(
        &self,
        redis: &mut Connection,
        name: &str,
        tags: &[Tag],
    ) -> RedisResult<(Option<Vec<u8>>, Tokens)> {
        let mut pipe = redis::pipe();
        pipe.cmd("GET").arg(name);
        if let Connection::Cluster(_) = redis {
            // A pipeline goes to one shard, so this is two, side by side.
            let mut other = redis.clone();
            let ((entry,), tokens) =
                tokio::try_join!(biased; pipe.query_async(&mut other), self.tokens(redis, tags))?;
            return Ok((entry, tokens));
        }
        let (entry, values, time) = self.ask_for_tokens(&mut pipe, tags).query_async(redis).await?;
        Ok((entry, Tokens::new(tags, values, time)))
    }

    async fn tokens(&self, redis: &mut Connection, tags: &[Tag]) -> RedisResult<Tokens> {
        let (values, time) = self.ask_for_tokens(&mut redis::pipe(), tags).query_async(redis).await?;
        Ok(Tokens::new(tags, values, time))
    }

    fn ask_for_tokens<'a>(&self, pipe: &'a mut Pipeline, tags: &[Tag]) -> &'a Pipeline {
        let mut get = Cmd::with_capacity(tags.len() + 2, 64 * (tags.len() + 1));
        get.arg("MGET").arg(self.keys.control("head"));
        for tag in tags {
            get.arg(self.keys.token(*tag));
        }
        pipe.add_command(get).cmd("TIME")
    }

    fn judge(
        &self,
        packed: Packed,
        current: &Tokens,
        fence: &Fence,
        standing: Standing,
        asked: Moment,
    ) -> Entry {
        let clocks = Clocks::new(asked, current.time);
        let [as_of, born, fresh_until, grace_until, backup_until] =
            packed.times.map(|time| clocks.to_local(time));
        // A fill cannot have begun in the future, unless Redis's clock was set back.
        let as_of = if as_of > Moment::now() { Moment::LONG_AGO } else { as_of };
        let unchanged_since = asked.min(standing.unrecorded_since);
        let token = |&(tag, value): &(Tag, Option<TokenValue>)| {
            let matches = value.is_some_and(|value| current.values.binary_search(&(tag, value)).is_ok());
            // The fence's own token has seen every batch since, unless the leader has some that Redis lacks.
            let noted = fence.tokens.iter().find(|own| own.tag() == tag && unchanged_since == asked).cloned();
            let token =
                matches.then(|| noted.unwrap_or_else(|| self.feed.tokens().note_late(tag, unchanged_since)));
            token
                .filter(|token| token.invalidated_at() > unchanged_since)
                .unwrap_or_else(|| Token::overtaken(tag, as_of))
        };

        let redis_is_current =
            current.head.zip(standing.head).is_some_and(|(redis, own)| redis.includes(own));
        // An instance that has since widened a dependency has no use for narrower tags.
        let has_our_tags =
            fence.tokens.iter().all(|own| packed.tokens.iter().any(|(tag, _)| *tag == own.tag()));
        let basis = if redis_is_current { fence.basis.clone() } else { Basis::uncovered() };
        let same_epoch = packed.generation == fence.basis.generation() && has_our_tags;
        let basis = if same_epoch { basis } else { Basis::lapsed() };
        let variant =
            packed.selector.and_then(|selector| Variant::new(Vary::of_selector(&selector), selector));
        Entry {
            fence: Fence { as_of, basis, tokens: packed.tokens.iter().map(token).collect() },
            life: Life { born, fresh_until, grace_until, backup_until },
            response: packed.response,
            variant,
            shareable: false,
            from_credentials: false,
            hits: 0.into(),
            must_revalidate: packed.must_revalidate,
        }
    }
}
