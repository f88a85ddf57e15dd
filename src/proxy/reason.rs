//! Why a request was answered as it was. One enum drives `Cache-Status`, the log, the metrics and `explain`.

use std::fmt::NumBuffer;
use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use strum::{EnumCount, EnumMessage, IntoStaticStr, VariantArray};

use crate::http::buffer::Unbuffered;
use crate::http::policy::Unstorable;

pub static CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");

/// The comment on each variant is shown to users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumMessage, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Reason {
    /// It is fresh in this instance's memory.
    Memory,
    /// It is fresh in Redis.
    Redis,
    /// It has expired, and is served while one refresh runs.
    Grace,
    /// The origin failed or is saturated, so the last good copy is served.
    Backup,
    /// The row does not exist, so the guard answers.
    Guard,
    /// It shared the fetch of another request.
    Collapsed,

    /// Nothing is stored for it.
    Cold,
    /// What is stored is for other values of the headers in the origin's `Vary`.
    Vary,
    /// What is stored has outlived its lifetime.
    Expired,
    /// A row that it depends on has changed, or it was purged.
    Changed,
    /// The feed has not confirmed that what is stored is recent enough.
    Unconfirmed,
    /// The client asked not to be given what is stored.
    Request,

    /// Only GET and HEAD are cached.
    Method,
    /// The request has credentials.
    Credentials,
    /// The route has `cache = false`.
    Uncached,
    /// The request has a body, an upgrade, or a condition that only the origin can judge.
    Unusual,
    /// An audit has found that the page depends on who asks.
    Personal,
    /// In shadow mode the origin answers everything.
    Shadow,
    /// A rate limit was reached.
    Limited,

    /// The origin's status is not cacheable.
    Status,
    /// The origin said `no-store`.
    NoStore,
    /// The origin said `private`.
    Private,
    /// The origin said `no-cache`, or gave it no time to live.
    NoCache,
    /// The response sets a cookie.
    SetCookie,
    /// A header of the response hands out a session or token. `not_credentials` lists those that only look so.
    Token,
    /// The origin refused a fill that was sent as nobody, so each client's own request goes to it.
    Refused,
    /// The response is a stream, or has trailers.
    Stream,
    /// The origin said `Vary: *`, or that the response depends on the client's address.
    Varies,
    /// It is on no route, and the origin gave it no lifetime.
    NoLifetime,
    /// The body is larger than `cache.max_body`.
    TooLarge,

    /// The origin could not be reached, or did not answer in time.
    OriginError,
    /// The origin has as many requests as it is allowed.
    Saturated,
    /// The origin is failing, and is being given time to recover.
    CircuitOpen,
}

impl Reason {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn explanation(self) -> &'static str {
        self.get_documentation().unwrap_or_default()
    }

    /// Whether the origin was spared the request.
    pub fn is_hit(self) -> bool {
        matches!(
            self,
            Self::Memory | Self::Redis | Self::Grace | Self::Backup | Self::Guard | Self::Collapsed
        )
    }

    /// RFC 9211 §2.1 and §2.2.
    fn parameters(self) -> &'static str {
        match self {
            Self::Memory | Self::Redis | Self::Grace | Self::Backup | Self::Guard => "; hit",
            Self::Collapsed => "; fwd=miss; collapsed",
            Self::Cold => "; fwd=uri-miss",
            Self::Vary => "; fwd=vary-miss",
            Self::Expired | Self::Changed | Self::Unconfirmed => "; fwd=stale",
            Self::Request => "; fwd=request",
            Self::Method => "; fwd=method",
            Self::Credentials | Self::Uncached | Self::Unusual | Self::Personal | Self::Shadow => {
                "; fwd=bypass"
            }
            Self::Limited | Self::Saturated | Self::CircuitOpen => "",
            _ => "; fwd=miss",
        }
    }

    /// Adds seawall's member to `Cache-Status`, after those of caches nearer the origin.
    pub fn mark(self, headers: &mut HeaderMap, ttl: Option<i64>) {
        static WITHOUT_TTL: LazyLock<Vec<String>> =
            LazyLock::new(|| Reason::VARIANTS.iter().map(|reason| reason.member("", "")).collect());
        let member = match ttl {
            Some(ttl) => HeaderValue::try_from(self.member("; ttl=", ttl.format_into(&mut NumBuffer::new()))),
            None => HeaderValue::from_maybe_shared(Bytes::from(WITHOUT_TTL[self as usize].as_str())),
        };
        headers.append(&CACHE_STATUS, member.expect("it is all ASCII"));
    }

    fn member(self, label: &str, ttl: &str) -> String {
        ["seawall", self.parameters(), label, ttl, "; detail=", self.name()].concat()
    }
}

impl From<Unstorable> for Reason {
    fn from(why: Unstorable) -> Self {
        match why {
            Unstorable::Status => Self::Status,
            Unstorable::NoStore => Self::NoStore,
            Unstorable::Private => Self::Private,
            Unstorable::NoCache | Unstorable::Expired => Self::NoCache,
            Unstorable::SetCookie => Self::SetCookie,
            Unstorable::Token => Self::Token,
            Unstorable::EventStream => Self::Stream,
            Unstorable::VaryStar => Self::Varies,
            Unstorable::Credentials => Self::Credentials,
            Unstorable::NoLifetime => Self::NoLifetime,
        }
    }
}

impl From<Unbuffered> for Reason {
    fn from(why: Unbuffered) -> Self {
        match why {
            Unbuffered::TooLarge => Self::TooLarge,
            Unbuffered::Trailers | Unbuffered::Slow => Self::Stream,
        }
    }
}
