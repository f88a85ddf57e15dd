//! A stored response, with all that is needed to judge it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use http::HeaderMap;
use smallvec::SmallVec;

use super::{Basis, Demand, Life, Stored, Token};
use crate::clock::Moment;
use crate::http::vary::Vary;

/// What moka and the allocator spend on an entry, and the tokens of its URL and one row.
const OVERHEAD: usize = 500;
/// Those two, and three that whole routes share: the cache's, the route's and the table's.
const USUAL_TOKENS: usize = 5;
/// What each further token takes, with its place in the table, if no other entry shares it.
const TOKEN_OVERHEAD: usize = 88;

pub struct Entry {
    pub response: Stored,
    pub life: Life,
    pub fence: Fence,
    pub variant: Option<Box<Variant>>,
    /// May answer requests that carry credentials, off a route.
    pub shareable: bool,
    /// It was fetched with one client's credentials, and its key does not say whose.
    pub from_credentials: bool,
    pub must_revalidate: bool,
    /// Its first few, which the memory tier counts.
    pub hits: AtomicU8,
}

/// The state of a fill's tags, noted before it read anything.
#[derive(Clone)]
pub struct Fence {
    /// The response reflects every commit before this.
    pub as_of: Moment,
    pub basis: Basis,
    pub tokens: SmallVec<Arc<Token>, USUAL_TOKENS>,
}

/// The request headers that the response's `Vary` ties it to.
pub struct Variant {
    pub vary: Vary,
    pub selector: Vec<u8>,
    /// How many other variants of the URL have been stored beside this one.
    pub siblings: AtomicUsize,
}

impl Variant {
    pub fn new(vary: Vary, selector: Vec<u8>) -> Option<Box<Self>> {
        (!vary.is_empty()).then(|| Box::new(Self { vary, selector, siblings: AtomicUsize::new(0) }))
    }
}

impl Fence {
    /// When the first of its tags was invalidated, or [`Moment::NEVER`].
    pub fn invalidated_at(&self) -> Moment {
        self.tokens.iter().map(|token| token.invalidated_at()).min().unwrap_or(Moment::NEVER)
    }

    pub fn is_intact(&self) -> bool {
        self.invalidated_at() == Moment::NEVER
    }
}

impl Entry {
    pub fn meets(&self, demand: &Demand) -> bool {
        demand.met_by(&self.fence.basis, self.fence.as_of, self.fence.invalidated_at())
    }

    /// If this entry is for requests with other headers, what tells this request's variant apart.
    pub fn other_variant(&self, request: &HeaderMap) -> Option<Vec<u8>> {
        let variant = self.variant.as_ref()?;
        Some(variant.vary.selector(request)).filter(|selector| *selector != variant.selector)
    }

    pub fn weight(&self) -> usize {
        let selector =
            self.variant.as_ref().map_or(0, |variant| size_of::<Variant>() + variant.selector.len());
        size_of::<Self>()
            + OVERHEAD
            + self.fence.tokens.len().saturating_sub(USUAL_TOKENS) * TOKEN_OVERHEAD
            + selector
            + self.response.size()
    }
}
