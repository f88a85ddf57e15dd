//! How much of a Redis seawall may fill.
//!
//! A Redis that reaches `maxmemory` evicts the application's keys or refuses its writes. So seawall takes a share of
//! what the others leave free, and gives it back as they grow.

use std::collections::VecDeque;

use redis::{RedisResult, Value};

use super::link::{Connection, has_code};

const MIB: u64 = 1 << 20;
/// The default where `maxmemory` is not set, and the most that the default ever is.
const LARGEST_DEFAULT: u64 = 1024 * MIB;
/// The default where Redis will not say what room it has. It is a small part of the smallest that is sold.
const BLIND_DEFAULT: u64 = 4 * MIB;
/// With less than this, nothing is stored.
const SMALLEST: u64 = 64 * 1024;
/// The stream must hold enough for a follower to keep up, however full Redis is.
const SMALLEST_TRANSIT: u64 = 256 * 1024;
/// The most records that the stream keeps. A follower that falls further behind starts a new epoch.
const STREAM_LENGTH: usize = 4096;

pub const NO_ROOM: &str = "other keys leave it no room under maxmemory, so entries are kept in memory only. \
                           Raise maxmemory, or set redis.memory to take room from those keys";

/// What Redis says of its memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    /// The user may not run INFO.
    Unknown,
    Unlimited,
    /// Sums over the shards, but `free` is that of the fullest. It leaves out a tenth of that shard's `maxmemory`,
    /// which is kept clear for Redis's buffers, and so it can be negative.
    Limited {
        maxmemory: u64,
        used: u64,
        free: i64,
        shards: i64,
    },
}

impl Space {
    pub async fn read(mut redis: Connection) -> RedisResult<Self> {
        let reports = match redis::cmd("INFO").arg("memory").query_async(&mut redis).await {
            Ok(Value::Map(by_shard)) => by_shard.into_iter().map(|(_, report)| report).collect(),
            Ok(report) => vec![report],
            Err(error) if has_code(&error, &["NOPERM", "ERR"]) => return Ok(Self::Unknown),
            Err(error) => return Err(error),
        };
        Ok(Self::of(&redis::from_redis_value::<Vec<String>>(Value::Array(reports))?))
    }

    fn of(reports: &[String]) -> Self {
        let shard = |report: &String| {
            let field =
                |name| report.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
            let spared = field("mem_not_counted_for_evict:").unwrap_or(0);
            Some((field("maxmemory:")?, field("used_memory:")?.saturating_sub(spared)))
        };
        let Some(shards) = reports.iter().map(shard).collect::<Option<Vec<_>>>() else {
            return Self::Unknown;
        };
        let limited = shards.iter().filter(|(maxmemory, _)| *maxmemory > 0);
        let free = limited
            .map(|(maxmemory, used)| (maxmemory / 10 * 9).checked_signed_diff(*used).unwrap_or(i64::MAX))
            .min();
        free.map_or(Self::Unlimited, |free| Self::Limited {
            maxmemory: shards.iter().fold(0, |sum, (maxmemory, _)| maxmemory.saturating_add(sum)),
            used: shards.iter().fold(0, |sum, (_, used)| used.saturating_add(sum)),
            free,
            shards: shards.len() as i64,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    /// For entries and their tokens.
    pub entries: u64,
    /// For the stream, and as much again for each filter on its way to the followers.
    pub transit: u64,
}

impl Budget {
    /// `setting` is `redis.memory`, and `held` what entries and tokens take now.
    pub fn new(setting: Option<u64>, space: Space, held: u64) -> Self {
        let (entries, room) = match space {
            Space::Unknown => (setting.unwrap_or(BLIND_DEFAULT), setting.unwrap_or(0).max(BLIND_DEFAULT)),
            Space::Unlimited => (setting.unwrap_or(LARGEST_DEFAULT), u64::MAX),
            Space::Limited { maxmemory, used, free, shards } => {
                // The index also counts what Redis has evicted by itself.
                let held = held.min(used);
                // The second bound is for a Cluster, where all that is added before the next look may land on one shard.
                let share = (held.saturating_add_signed(free.saturating_mul(shards)) / 3)
                    .min(held.saturating_add_signed(free / 2));
                match setting {
                    Some(setting) if setting < maxmemory => (setting, share.max(setting) / shards as u64),
                    // A setting that cannot fit was not chosen with this Redis in mind.
                    _ => (share.min(setting.unwrap_or(LARGEST_DEFAULT)), share / shards as u64),
                }
            }
        };
        Self { entries, transit: (room / 4).max(SMALLEST_TRANSIT) }
    }

    pub fn has_room(&self) -> bool {
        self.entries >= SMALLEST
    }

    /// For a budget that was made without INFO or `redis.memory`.
    pub fn blind_advice(&self) -> String {
        format!(
            "Redis does not say how much room it has, so seawall stores only {} there. \
             Give its user +info, or set redis.memory",
            bytesize::ByteSize(self.entries)
        )
    }
}

/// How many records the stream may keep, by the sizes of those that one leader has appended.
#[derive(Default)]
pub struct StreamLength {
    sizes: VecDeque<u64>,
    total: u64,
    appended: u64,
}

impl StreamLength {
    /// The length once the term's record number `count` is in. A record that is tried again counts once.
    pub fn after(&mut self, count: u64, size: usize, budget: u64) -> usize {
        /// The heads, and what Redis spends on an item.
        const OVERHEAD: u64 = 96;
        if count == self.appended {
            self.appended += 1;
            self.total += size as u64 + OVERHEAD;
            self.sizes.push_back(size as u64 + OVERHEAD);
        }
        while self.sizes.len() > STREAM_LENGTH || self.total > budget && self.sizes.len() > 2 {
            self.total -= self.sizes.pop_front().unwrap_or(0);
        }
        // Until this term has filled the stream, the last one's records stay for followers that are still reading them.
        if self.sizes.len() as u64 == self.appended { STREAM_LENGTH } else { self.sizes.len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In MiB, for shards that each have a `maxmemory` and a use.
    fn entries(setting: Option<u64>, shards: &[(u64, u64)], held: u64) -> u64 {
        let report =
            |(max, used): &(u64, u64)| format!("used_memory:{}\r\nmaxmemory:{}\r\n", used * MIB, max * MIB);
        let space = Space::of(&shards.iter().map(report).collect::<Vec<_>>());
        Budget::new(setting.map(|setting| setting * MIB), space, held * MIB).entries / MIB
    }

    #[test]
    fn the_default_is_a_third_of_what_others_leave() {
        assert_eq!(entries(None, &[(100, 30)], 0), 20);
        assert_eq!(entries(None, &[(100, 50)], 20), 20);
        assert_eq!(entries(None, &[(100, 95)], 20), 5);
        assert_eq!(entries(None, &[(100, 95)], 0), 0);
        assert_eq!(entries(None, &[(100, 30)], 900), 30);
        assert_eq!((entries(None, &[(0, 30)], 0), entries(None, &[(100_000, 30)], 0)), (1024, 1024));
        assert_eq!(Space::of(&["used_memory:1".into()]), Space::Unknown);
    }

    #[test]
    fn the_fullest_shard_decides() {
        assert_eq!(entries(None, &[(100, 10), (100, 80), (0, 10)], 0), 5);
        assert_eq!(entries(None, &[(100, 10), (100, 80), (100, 10)], 15), 15);
    }

    #[test]
    fn a_setting_holds_unless_it_cannot_fit() {
        assert_eq!((entries(Some(60), &[(100, 95)], 0), entries(Some(1024), &[(100, 30)], 0)), (60, 20));
    }

    #[test]
    fn large_records_shorten_the_stream_and_small_ones_lengthen_it() {
        let mut stream = StreamLength::default();
        let mut append = |counts: std::ops::Range<u64>, size| {
            counts
                .flat_map(|count| [count; 2])
                .map(|count| stream.after(count, size, 1_000_000))
                .fold(0, |_, last| last)
        };
        assert_eq!((append(0..50, 9_904), append(50..500, 9_904), append(500..9_000, 4)), (4096, 100, 4096));
    }
}
