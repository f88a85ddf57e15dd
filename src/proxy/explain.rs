//! What would happen to a request, and why. It sends nothing to the origin, and shows no body or credential.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use http::header::HOST;
use http::{HeaderName, HeaderValue, Request, Uri};
use serde::{Deserialize, Serialize};

use super::lookup::Lookup;
use super::{Proxy, Reason, Visit};
use crate::cache::{Basis, Entry, Key, ShapeId, Tag};
use crate::clock::Moment;
use crate::route::{KeyFields, PartKind, Standing, Unmatched};
use crate::server::Client;

/// Stored variants of one URL that are looked at.
const MAX_SIBLINGS: usize = 1000;

#[derive(Serialize, Deserialize)]
pub struct Question {
    pub url: String,
    /// Names and values. A name may come more than once.
    #[serde(default)]
    pub headers: Vec<(String, String)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Explanation {
    /// The `detail` that `Cache-Status` would have.
    pub reason: String,
    /// Labels and texts, for people.
    pub lines: Vec<(String, String)>,
}

impl Explanation {
    fn say(&mut self, label: &str, text: impl Into<String>) {
        self.lines.push((label.into(), text.into()));
    }
}

pub fn parse_url(url: &str) -> Result<Uri, String> {
    let uri = url.trim().parse::<Uri>().ok().filter(|uri| uri.path().starts_with('/'));
    uri.ok_or_else(|| format!("{url:?} is neither a path such as /products/1 nor a URL with its scheme"))
}

fn ago(moment: Moment) -> String {
    format!("{} ago", span(moment.elapsed()))
}

fn span(duration: Duration) -> humantime::FormattedDuration {
    let coarse = if duration.as_secs() < 10 {
        Duration::from_millis(duration.as_millis() as u64)
    } else {
        Duration::from_secs(duration.as_secs())
    };
    humantime::format_duration(coarse)
}

impl Proxy {
    /// It walks the whole cache, so call it where blocking is allowed.
    pub async fn explain(&self, question: &Question) -> Result<Explanation, String> {
        let mut visit = self.imagined_visit(question)?;
        let (mut out, mut key) = (Explanation::default(), vec![]);
        out.say("route", self.describe_route(&visit.request.uri));
        let stored: Vec<_> = self
            .core
            .memory
            .tagged(self.url_tag(visit.route, &visit.request.uri))
            .take(MAX_SIBLINGS)
            .collect();
        // A bare path means whichever host clients use.
        let host = stored.first().and_then(|(key, _)| HeaderValue::from_bytes(KeyFields::of(key).host).ok());
        if let Some(host) = host.or_else(|| self.route(&visit)?.1.guard.as_ref()?.host.lock().clone()) {
            visit.request.headers.entry(HOST).or_insert(host);
        }
        let bypass = self.key(&mut visit, false, &mut key);
        self.describe_key(&visit, &mut out);
        let tags = self.describe_tags(&visit, &mut out);

        let demand = self.bounded_demand(&visit);
        let (entry, reason) = match (bypass, self.lookup(&visit, &mut key, &demand, visit.began)) {
            (Some(reason), _) => (None, reason),
            (None, Lookup::Hit(entry, reason)) => (Some(entry), reason),
            (None, Lookup::Miss(entry, reason)) => (entry, self.why_missed(&visit, &key, reason).await),
        };
        out.say("outcome", format!("{}: {}", reason.name(), reason.explanation()));
        out.reason = reason.name().into();
        if reason != Reason::Guard && self.missing(&visit, &key).is_some() {
            out.say(
                "guard",
                "no row has this key, but it refuses only once the origin's answers to such requests agree",
            );
        }
        if let Some(entry) = entry {
            describe_entry(&entry, &tags, &mut out);
        }
        describe_splits(&key, &stored.into_iter().map(|(key, _)| key).collect::<Vec<_>>(), &mut out);
        Ok(out)
    }

    fn imagined_visit(&self, question: &Question) -> Result<Visit, String> {
        let uri = parse_url(&question.url)?;
        let (mut request, ()) = Request::new(()).into_parts();
        for (name, value) in &question.headers {
            let header = HeaderName::try_from(name.trim()).ok().zip(HeaderValue::try_from(value.trim()).ok());
            request.headers.extend([header.ok_or_else(|| format!("the header {name:?} is not valid"))?]);
        }
        if let Some(host) = uri.authority().and_then(|host| HeaderValue::try_from(host.as_str()).ok()) {
            request.headers.entry(HOST).or_insert(host);
        }
        request.uri = uri.path_and_query().cloned().map_or_default(Uri::from);
        let (client, route) =
            (Client { peer: None, tls: self.config.tls.is_some() }, self.router.find(&request.uri));
        Ok(Visit { request, client, began: Moment::now(), route, standing: Standing::Anonymous })
    }

    async fn why_missed(&self, visit: &Visit, key: &[u8], reason: Reason) -> Reason {
        if self.missing(visit, key).is_some_and(|missing| self.would_refuse(visit, &missing)) {
            return Reason::Guard;
        }
        if let Some(fleet) = self.core.fleet.as_ref().filter(|_| visit.route.is_some()) {
            let found =
                fleet.store.read(key, &self.fence(visit), Moment::now()).await.and_then(|found| found.entry);
            if found
                .is_some_and(|entry| entry.meets(&self.demand(visit)) && visit.began < entry.life.grace_until)
            {
                return Reason::Redis;
            }
        }
        self.why_unshared(visit, key).unwrap_or(reason)
    }

    fn describe_route(&self, uri: &Uri) -> String {
        let path = |found| &self.router.route(found).path;
        match self.router.explain(uri) {
            Ok(found) => path(found).to_string(),
            Err(Unmatched::NoRoute) => "none, so it is cached only if the origin gives it a lifetime".into(),
            Err(Unmatched::TrailingSlash(near)) => {
                format!("none, but {} would match if not for a trailing slash", path(near))
            }
            Err(Unmatched::Query(near)) => {
                format!("none: {} is limited to other values of its query", path(near))
            }
            Err(Unmatched::Ambiguous(why)) => {
                format!("none: an origin could read this path as another ({why})")
            }
        }
    }

    fn describe_key(&self, visit: &Visit, out: &mut Explanation) {
        let parts = self.router.key_parts(visit.route, &visit.request, visit.client.tls).into_iter();
        let parts = parts.map(|part| match part.kind {
            PartKind::Host if part.value.is_empty() => "host (not given)".to_owned(),
            PartKind::Credential | PartKind::Cookie => format!("{} {}", part.kind, part.name),
            PartKind::Query | PartKind::Header => format!("{} {}={}", part.kind, part.name, part.value),
            _ => format!("{} {}", part.kind, part.value),
        });
        out.say("key", parts.collect::<Vec<_>>().join(", "));
    }

    /// Returns what each tag that an entry might carry stands for.
    fn describe_tags(&self, visit: &Visit, out: &mut Explanation) -> BTreeMap<Tag, String> {
        let mut names = BTreeMap::from([
            (Tag::everything(), "a purge of everything".to_owned()),
            (Tag::off_route(), "a purge with a wildcard".to_owned()),
            (self.url_tag(visit.route, &visit.request.uri), "a purge of, or a write to, its URL".to_owned()),
        ]);
        names.extend(self.route(visit).map(|(_, state)| (state.tag, "a purge of its route".to_owned())));
        let basis = self.basis(visit);
        if let Some(cause) = self.volatility(visit) {
            out.say(
                "lifetime",
                format!("only max_staleness, because {cause} and the route sets no ttl of its own"),
            );
        } else if matches!(basis, Basis::Uncovered(_)) {
            out.say(
                "feed",
                "it does not cover this route now, so entries last only max_staleness. /status says why",
            );
        }
        for followed in self.followed(visit, &basis) {
            let (dependency, table) = (followed.dependency, &followed.dependency.shape.table);
            let (shape, tags) = (ShapeId::of(&dependency.shape), self.request_tags(visit, &followed));
            let values = visit.route.and_then(|found| self.router.values(found, dependency, &visit.request));
            let text = match values.filter(|_| tags.is_some()) {
                _ if dependency.sources.is_empty() => format!("any row of {table}"),
                _ if dependency.reads_response() => format!("{dependency}, with values from the response"),
                None => format!("any row of {table}, widened from {dependency}"),
                Some(values) => {
                    let pairs = dependency
                        .shape
                        .columns
                        .iter()
                        .zip(values)
                        .map(|(column, value)| format!("{column} = {value:?}"));
                    format!("{table} where {}", pairs.collect::<Vec<_>>().join(" and "))
                }
            };
            names.extend(tags.into_iter().flatten().map(|tag| (tag, format!("a change to {text}"))));
            names.insert(shape.any_row(), format!("a change to a row of {table}"));
            names.insert(
                shape.whole(),
                format!("a change to {table} whose rows the feed could not tell apart"),
            );
            out.say("tag", text);
        }
        names
    }
}

fn describe_entry(entry: &Entry, names: &BTreeMap<Tag, String>, out: &mut Explanation) {
    let (life, now) = (entry.life, Moment::now());
    let until = match life.fresh_until {
        Moment::NEVER => "fresh until a change".into(),
        end if end > now => format!("fresh for {} more", span(end.since(now))),
        end => format!("expired {}", ago(end)),
    };
    out.say(
        "stored",
        format!(
            "{}, {} bytes, fetched {}, {until}",
            entry.response.status(),
            entry.response.body().len(),
            ago(life.born)
        ),
    );
    let dead = entry.fence.tokens.iter().filter(|token| token.invalidated_at() != Moment::NEVER);
    if let Some(token) = dead.max_by_key(|token| token.invalidated_at()) {
        let what = names
            .get(&token.tag())
            .map_or("a change to a row that it shows, or a purge of its Surrogate-Key", String::as_str);
        out.say("invalidated", format!("{}, by {what}", ago(token.invalidated_at())));
    }
    if let Some(variant) = &entry.variant {
        out.say(
            "varies by",
            variant.vary.names().iter().map(HeaderName::as_str).collect::<Vec<_>>().join(", "),
        );
    }
}

/// Names what differs among the keys stored for the URL. The values are other clients', so they are not shown.
fn describe_splits(own: &[u8], stored: &[Key], out: &mut Explanation) {
    let keys: Vec<_> =
        stored.iter().map(|key| &key[..]).chain([own]).map(|key| KeyFields::of(key).named()).collect();
    for name in keys.iter().flat_map(BTreeMap::keys).collect::<BTreeSet<_>>() {
        let values = keys.iter().map(|key| key.get(name)).collect::<BTreeSet<_>>().len();
        if values > 1 {
            out.say(
                "split by",
                format!(
                    "{name}: {values} values among this request and the {} stored for its URL",
                    stored.len()
                ),
            );
        }
    }
}
