//! The tags that an entry carries, noted before its fill so that a change during the fill is not missed.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use http::{HeaderMap, Uri};

use super::{Proxy, Visit};
use crate::cache::{Basis, Fence, ShapeId, Tag};
use crate::clock::Moment;
use crate::config::{Dependency, Source};
use crate::http::encoding;
use crate::postgres::KeyType;
use crate::route::{Match, Values};
use crate::sql;

/// The most `Surrogate-Key` names that are told apart for one response. With more, a purge of any key drops it.
const MAX_SURROGATE_KEYS: usize = 1024;

/// One of a route's dependencies, as far as the feed can follow it just now.
pub struct Followed<'a> {
    pub dependency: &'a Dependency,
    shape: ShapeId,
    /// Empty if rows cannot be told apart.
    types: &'a [KeyType],
}

impl Followed<'_> {
    /// The tags for these rows, or `None` if any is in doubt.
    fn exact(&self, rows: Option<Vec<Values>>) -> Option<Vec<Tag>> {
        let values =
            rows.filter(|_| !self.types.is_empty())?.into_iter().map(|row| self.shape.value(self.types, row));
        std::iter::once(Some(self.shape.whole())).chain(values).collect()
    }
}

impl Proxy {
    /// Notes the state of every tag that the request alone gives.
    pub(super) fn fence(&self, visit: &Visit) -> Fence {
        let as_of = Moment::now();
        let mut tags = vec![Tag::everything(), self.url_tag(visit.route, &visit.request.uri)];
        let basis = self.basis(visit);
        tags.push(self.route(visit).map_or(Tag::off_route(), |(_, state)| state.tag));
        for followed in self.followed(visit, &basis).filter(|followed| !followed.dependency.reads_response())
        {
            tags.extend(
                self.request_tags(visit, &followed).unwrap_or_else(|| vec![followed.shape.any_row()]),
            );
        }
        tags.sort_unstable();
        tags.dedup();
        Fence { as_of, basis, tokens: tags.into_iter().map(|tag| self.core.tokens.note(tag)).collect() }
    }

    /// Adds the tags that only the response gives, each checked against what was invalidated since `began`.
    pub(super) fn complete_fence(
        &self,
        visit: &Visit,
        fence: &mut Fence,
        began: Moment,
        headers: &HeaderMap,
        body: &Bytes,
    ) {
        let keys =
            headers.get_all("surrogate-key").into_iter().flat_map(|line| Tag::surrogates(line.as_bytes()));
        let mut tags: Vec<_> = keys.take(MAX_SURROGATE_KEYS + 1).collect();
        if let Some(surplus) = tags.get_mut(MAX_SURROGATE_KEYS) {
            *surplus = Tag::any_surrogate();
        }
        let json = std::cell::LazyCell::new(|| {
            let body = encoding::decode(headers, body, self.decoded_limit())?;
            serde_json::from_slice::<serde_json::Value>(&body).ok()
        });
        let mut widened = false;
        for followed in
            self.followed(visit, &fence.basis).filter(|followed| !followed.dependency.sources.is_empty())
        {
            if followed.dependency.reads_response() {
                let rows = visit.route.zip(json.as_ref()).and_then(|(found, json)| {
                    self.router.response_values(found, followed.dependency, &visit.request, json)
                });
                let exact = followed.exact(rows);
                widened |= exact.is_none();
                tags.extend(exact.unwrap_or_else(|| vec![followed.shape.any_row()]));
            } else {
                widened |= fence.tokens.iter().any(|token| token.tag() == followed.shape.any_row());
            }
        }
        if let Some((_, state)) =
            self.route(visit).filter(|_| widened && matches!(fence.basis, Basis::Covered(_)))
        {
            state.widened.fetch_add(1, Ordering::Relaxed);
        }
        tags.sort_unstable();
        tags.dedup();
        tags.retain(|tag| fence.tokens.iter().all(|token| token.tag() != *tag));
        if !tags.is_empty() {
            let late = tags.into_iter().map(|tag| self.core.tokens.note_late(tag, began));
            fence.tokens = fence.tokens.iter().map(Arc::clone).chain(late).collect();
        }
    }

    pub(super) fn request_tags(&self, visit: &Visit, followed: &Followed) -> Option<Vec<Tag>> {
        let values = self.router.values(visit.route?, followed.dependency, &visit.request);
        followed.exact(values.map(|values| vec![values]))
    }

    pub(super) fn basis(&self, visit: &Visit) -> Basis {
        if self.route(visit).is_some_and(|(route, _)| route.infers_dependencies)
            || self.volatility(visit).is_some()
        {
            return Basis::uncovered();
        }
        self.route(visit)
            .and_then(|(_, state)| state.watch.as_ref())
            .map_or(Basis::TimeOnly, |watch| watch.basis())
    }

    /// Why the response can change with no row changing, so that the feed cannot vouch for it.
    pub(super) fn volatility(&self, visit: &Visit) -> Option<Cow<'_, str>> {
        let (found, volatility) = (visit.route?, &self.route(visit)?.0.volatility);
        let names_a_moment = |source: &&Source| {
            let value = self.router.bound_value(found, source, &visit.request);
            value.ok().flatten().is_some_and(|value| sql::names_a_moment(&value))
        };
        volatility.cause.as_deref().map(Cow::from).or_else(|| {
            let source = volatility.parameters.iter().find(names_a_moment)?;
            Some(format!("the value of {source} is read by the clock").into())
        })
    }

    pub(super) fn followed<'a>(
        &'a self,
        visit: &Visit,
        basis: &'a Basis,
    ) -> impl Iterator<Item = Followed<'a>> + use<'a> {
        self.route(visit).into_iter().flat_map(move |(route, state)| {
            // Where the origin reads the guard's key in its own way, a tag made from that key names the wrong row.
            let misread = route.guard.as_ref().filter(|_| state.misread().is_some());
            let shapes = state.watch.iter().flat_map(|watch| watch.shapes());
            route.depends_on.iter().zip(shapes).enumerate().map(move |(index, (dependency, &shape))| {
                let in_doubt = misread.is_some_and(|guard| {
                    guard.sources.iter().any(|source| dependency.sources.contains(source))
                });
                let types = match basis {
                    Basis::Covered(coverage) if !in_doubt => coverage.types[index].as_slice(),
                    _ => &[],
                };
                Followed { dependency, shape, types }
            })
        })
    }

    /// What a purge or a write names the entry by: its path and query, less the parameters that its route ignores.
    pub(super) fn url_tag(&self, route: Option<Match>, uri: &Uri) -> Tag {
        Tag::url(&self.router.keyed_target(route, uri))
    }

    /// How far a compressed body is expanded to be looked at.
    pub(super) fn decoded_limit(&self) -> usize {
        4 * self.config.cache.max_body as usize
    }
}
