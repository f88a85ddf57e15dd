//! An entry as Redis holds it: an 8-byte checksum, which also serves as its id, then the postcard encoding.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::cache::{Stored, Tag};
use crate::clock::Moment;

/// A tag's random value in Redis.
pub type TokenValue = [u8; 8];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Packed {
    /// The coverage that the fill began under, if any.
    pub generation: Option<u64>,
    /// Each tag's token as it was before the fill; `None` if the fill was overtaken.
    pub tokens: Vec<(Tag, Option<TokenValue>)>,
    /// As-of, birth and the three deadlines, in microseconds by Redis's clock.
    pub times: [u64; 5],
    pub selector: Option<Vec<u8>>,
    pub must_revalidate: bool,
    pub response: Stored,
}

impl Packed {
    pub fn encode(&self) -> Vec<u8> {
        let start = Vec::with_capacity(self.response.size() + 256);
        let mut bytes =
            postcard::to_extend(&(TokenValue::default(), self), start).expect("plain data always encodes");
        let checksum = xxh3_64(&bytes[8..]);
        bytes[..8].copy_from_slice(&checksum.to_le_bytes());
        bytes
    }

    /// How many bytes of an encoded entry surely hold its tokens, given the first few.
    pub fn length_with_tokens(start: &[u8]) -> Option<usize> {
        let ((_, _, count), rest): ((TokenValue, Option<u64>, u32), _) =
            postcard::take_from_bytes(start).ok()?;
        Some(start.len() - rest.len() + count as usize * size_of::<(Tag, Option<TokenValue>)>())
    }

    /// The tokens, from that many bytes. The checksum is not checked.
    pub fn tokens_in(start: &[u8]) -> Option<Vec<(Tag, Option<TokenValue>)>> {
        postcard::from_bytes::<(TokenValue, Option<u64>, _)>(start).ok().map(|(_, _, tokens)| tokens)
    }

    /// `None` if the bytes are damaged in any way.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (checksum, rest) = bytes.split_first_chunk()?;
        (xxh3_64(rest) == u64::from_le_bytes(*checksum)).then(|| postcard::from_bytes(rest).ok())?
    }
}

/// One instant by both this process's clock and Redis's. Instances compare times only through Redis's clock, so
/// theirs need not agree.
#[derive(Clone, Copy)]
pub struct Clocks {
    local: Moment,
    redis_micros: u64,
}

impl Clocks {
    /// `time` is Redis's answer to TIME. For an entry never to look younger than it is, a writer passes the moment
    /// that the answer came, and a reader the moment that it asked.
    pub fn new(local: Moment, (seconds, micros): (u64, u64)) -> Self {
        Self { local, redis_micros: seconds * 1_000_000 + micros }
    }

    pub fn to_redis(self, moment: Moment) -> u64 {
        let (later, earlier) = (moment.since(self.local).as_micros(), self.local.since(moment).as_micros());
        match moment {
            Moment::NEVER => u64::MAX,
            _ => (self.redis_micros + later as u64).saturating_sub(earlier as u64),
        }
    }

    pub fn to_local(self, micros: u64) -> Moment {
        let span = std::time::Duration::from_micros(micros.abs_diff(self.redis_micros));
        if micros >= self.redis_micros { self.local + span } else { self.local - span }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn entries_round_trip_and_any_damage_makes_a_miss() {
        let mut random = fastrand::Rng::with_seed(7);
        for _ in 0..300 {
            let body: Vec<u8> = (0..random.usize(..300)).map(|_| random.u8(..)).collect();
            let packed = Packed {
                generation: random.bool().then(|| random.u64(..)),
                tokens: (0..random.u8(..8))
                    .map(|_| (Tag(random.u64(..)), Some(random.u64(..).to_le_bytes())))
                    .collect(),
                times: [0; 5].map(|_| random.u64(..)),
                selector: random.bool().then(|| body.clone()),
                must_revalidate: random.bool(),
                response: Stored::new(http::StatusCode::OK, &http::HeaderMap::new(), &body),
            };
            let mut bytes = packed.encode();
            let length = Packed::length_with_tokens(&bytes[..24]).unwrap().min(bytes.len());
            assert_eq!(Packed::tokens_in(&bytes[..length]).as_ref(), Some(&packed.tokens));
            assert_eq!(Packed::decode(&bytes), Some(packed));
            let at = random.usize(..bytes.len());
            assert_eq!(Packed::decode(&bytes[..at]), None);
            bytes[at] ^= 1 << random.u8(..8);
            assert_eq!(Packed::decode(&bytes), None);
        }
    }
}
