//! Every setting of a route, and the checks between them.

use std::collections::BTreeMap;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use serde_json::json;
use strum::{EnumString, IntoStaticStr, VariantNames};

use super::dependency::Dependency;
use super::document::Node;
use super::error::{Problem, nearest};
use super::kinds::{FLAG, List, Map, Optional, OrNever, Parsed, Text, choice, count, share, table, time};
use super::paths::PathTemplate;
use super::pattern::Pattern;
use super::rate_limit::RateLimit;
use super::section::section;
use super::source::Source;
use super::statement::Statement;

section! {
    /// A `[[route]]`, with `[defaults]` merged into its `policy`.
    pub struct Route {
        /// The requests that this route covers. `{name}` matches one segment and `{*name}` the rest.
        path: PathTemplate = Parsed("a path such as \"/products/{id}\"", str::parse::<PathTemplate>);
        /// Limits the route to requests whose query parameters have one of these values. `""` stands for absent.
        query: BTreeMap<String, Vec<String>> = Map(List(Text));
        /// If false, requests pass straight to the origin.
        cache: bool = FLAG, default true;
        /// The rows that the response is made from. Required, except with `sql` or `cache = false`. With `[]`
        /// only time expires the route.
        depends_on: Vec<Dependency> = List(DEPENDENCY);
        /// The part of a parameter that is the column's value.
        params: BTreeMap<String, Pattern> = Map(Parsed("a pattern such as \"eq.{}\" or \"{}-*\"", str::parse::<Pattern>));
        /// Answers GET and HEAD with the origin's 404, without asking it, when this row does not exist.
        guard: Option<Dependency> = Optional(DEPENDENCY);
        /// What the guard answers, in place of what it has learned from the origin.
        guard_response: GuardResponse = table::<GuardResponse>(), default {};
        /// The share of missing keys that the guard lets through. Less takes more memory.
        guard_false_positives: f64 = share("0.000001%", "50%"), default "0.01%";
        /// A rate limit on this route.
        rate_limit: Option<RateLimit> = Optional(table::<RateLimit>());
        /// Answers from this read-only statement, as JSON, in place of an origin.
        sql: Option<Statement> = Optional(Parsed("one SQL query, with parameters such as {id}", str::parse::<Statement>));
        /// With `sql`: `one` gives an object or a 404, and `many` an array.
        returns: Returns = choice::<Returns>(), default "many";
        /// With `sql`: how long the statement may run.
        statement_timeout: Duration = time("1ms", "1h"), default "5s";
    }
    also {
        /// The settings that `[defaults]` can give.
        policy: Policy
    }
    derived {
        /// A SQL route with no `depends_on`, which depends on whatever tables its statement reads.
        infers_dependencies: bool,
        /// The route itself sets `ttl`, and so accepts that what it shows of the clock gets that old.
        has_own_ttl: bool,
        volatility: Volatility,
        /// A hash of everything here that bears on what is cached, the same in every process.
        fingerprint: u64,
    }
    check check_route;
}

section! {
    pub struct Policy {
        /// How long a response is fresh, unless the origin gives a lifetime. A change drops it sooner.
        ttl: Option<Duration> = OrNever(time("0s", "10y")), default "5m";
        /// The most that is added to the lifetime at random, so that entries filled together do not expire together.
        jitter: f64 = share("0%", "1000%"), default "40%";
        /// How long an expired response is still served while one refresh runs, unless the origin gave its lifetime.
        grace: Duration = time("0s", "10y"), default "1m";
        /// How long after that it is kept, to be served only when the origin fails.
        backup: Duration = time("0s", "10y"), default "24h";
        /// How long a 404 or 410 is fresh.
        not_found_ttl: Duration = time("0s", "10y"), default "1m";
        /// A response reflects every commit older than this, whatever has failed.
        max_staleness: Duration = time("100ms", "24h"), default "1s";
        /// With `strict`, a response reflects every commit made before its request began.
        consistency: Consistency = choice::<Consistency>(), default "bounded";
        /// Requests with credentials skip the cache, or are cached for each user, or have their credentials removed.
        credentials: Credentials = choice::<Credentials>(), default "bypass";
        /// Query parameters and response headers that only look like credentials.
        not_credentials: Vec<String> = List(GLOB), default [];
        /// Sends a shared fill with its first client's address and `User-Agent`, in place of nobody's.
        fill_as_client: bool = FLAG, default false;
        /// Headers to leave out of the key, beside the harmless ones.
        ignore_headers: Vec<String> = List(HEADER_GLOB), default [];
        /// Cookies to remove from the key and the fill, beside the harmless ones.
        ignore_cookies: Vec<String> = List(GLOB), default [];
        /// Query parameters to remove from the key and the fill.
        ignore_query: Vec<String> = List(GLOB), default [];
        /// Harmless headers that matter here after all. A route's list adds to that of `[defaults]`.
        key_headers: Vec<HeaderName> = List(HEADER), default [];
        /// The origin's `Cache-Control` directives to disregard. Clients still get them.
        override_origin: Vec<String> = List(DIRECTIVE), default [];
        /// The share of hits that are fetched again and compared, to find forgotten dependencies.
        audit: f64 = share("0%", "100%"), default "0%";
    }
}

section! {
    pub struct GuardResponse {
        /// The status. By default, the origin's.
        status: Option<u16> = Optional(count::<u16>("200", "599"));
        /// The body. By default, the origin's.
        body: Option<String> = Optional(Text);
        /// The `Content-Type` of `body`.
        content_type: HeaderValue = CONTENT_TYPE, default "application/json";
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Consistency {
    Bounded,
    Strict,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Credentials {
    Bypass,
    PerUser,
    Public,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Returns {
    One,
    Many,
}

/// What makes a route's responses change with no row changing. Those responses last `max_staleness`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Volatility {
    /// What makes all of them change, such as "the statement calls now()".
    pub cause: Option<String>,
    /// The parameters that may be read as a date or time, for which a value such as `today` is a cause.
    pub parameters: Vec<Source>,
}

impl Volatility {
    pub fn advice(&self) -> Option<String> {
        let cause = self.cause.as_ref()?;
        Some(format!(
            "{cause}, so responses last only max_staleness. To keep them longer, set `ttl` on the route itself"
        ))
    }
}

const DEPENDENCY: Parsed<Dependency> =
    Parsed("a table, or rows such as \"products.id = {id}\"", str::parse::<Dependency>);

const GLOB: Parsed<String> = Parsed("a name, with * for any text", |text| match text {
    "" => Err("the name is empty".to_owned()),
    _ => Ok(text.to_owned()),
});

const HEADER: Parsed<HeaderName> = Parsed("a header's name", |text| match text.parse() {
    Ok(name) if !text.contains('*') => Ok(name),
    _ => Err(format!("{text:?} is not the name of one header")),
});

const HEADER_GLOB: Parsed<String> = Parsed("a name, with * for any text", |text| {
    let name = text.parse::<HeaderName>().map_err(|_| format!("{text:?} is not the name of a header"))?;
    if name == http::header::AUTHORIZATION || name == http::header::COOKIE {
        return Err(format!(
            "ignoring {text} would show one user's response to another: see credentials = \"public\""
        ));
    }
    Ok(name.to_string())
});

const CONTENT_TYPE: Parsed<HeaderValue> =
    Parsed("a media type", |text| text.parse().map_err(|_| format!("{text:?} cannot be sent in a header")));

const DIRECTIVE: Parsed<String> = Parsed(
    "max-age, s-maxage, expires, private, no-cache, no-store, must-revalidate or proxy-revalidate",
    |text| {
        let directive = text.to_ascii_lowercase().replace('_', "-");
        if DIRECTIVE.0.split([',', ' ']).any(|known| known.len() > 2 && known == directive) {
            Ok(directive)
        } else {
            Err(format!("{text:?} is not a directive that can be overridden"))
        }
    },
);

impl Route {
    /// `depends_on`, then the guard's row.
    pub fn dependencies(&self) -> impl Iterator<Item = &Dependency> {
        self.depends_on.iter().chain(&self.guard)
    }

    /// Every value that a dependency, the guard or the statement reads.
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        let bound = self.sql.iter().flat_map(|statement| &statement.parameters);
        self.dependencies().flat_map(|dependency| &dependency.sources).chain(bound)
    }

    /// The entry of `params` for this value.
    pub fn pattern(&self, source: &Source) -> Option<&Pattern> {
        self.params.iter().find(|(name, _)| source.is_called(name)).map(|(_, pattern)| pattern)
    }

    /// This route, once the rest of what its statement reads is known.
    #[must_use]
    pub fn depending_also_on(&self, more: impl Iterator<Item = Dependency>) -> Self {
        let mut route = Self { infers_dependencies: false, ..self.clone() };
        route.depends_on.extend(more);
        route.take_fingerprint();
        route
    }

    /// This route, once it is known what its statement or its views depend on beside rows.
    #[must_use]
    pub fn with_volatility(&self, volatility: Volatility) -> Self {
        let mut route = self.clone();
        if self.cache && !self.has_own_ttl {
            route.volatility = volatility;
            route.take_fingerprint();
        }
        route
    }

    pub(super) fn finish(&mut self, defaults: &Policy) {
        // Were a route's list to replace the default one, adding a header would silently drop others from the key.
        self.policy.key_headers.extend(defaults.key_headers.iter().cloned());
        self.policy.key_headers.sort_by(|a, b| a.as_str().cmp(b.as_str()));
        self.policy.key_headers.dedup();
        self.take_fingerprint();
    }

    fn take_fingerprint(&mut self) {
        let policy = &self.policy;
        let names: [&str; 3] = [policy.consistency.into(), policy.credentials.into(), self.returns.into()];
        let definition = json!([
            [self.path.as_str(), &self.query, self.cache, self.infers_dependencies, names],
            self.depends_on.iter().map(Dependency::to_string).collect::<Vec<_>>(),
            self.params.iter().map(|(name, pattern)| (name, pattern.to_string())).collect::<Vec<_>>(),
            self.sql.as_ref().map(Statement::text),
            self.sources().map(Source::to_string).collect::<Vec<_>>(),
            [
                policy.ttl,
                policy.jitter,
                policy.grace,
                policy.backup,
                policy.not_found_ttl,
                policy.max_staleness
            ],
            [&policy.ignore_headers, &policy.ignore_cookies, &policy.ignore_query, &policy.override_origin],
            policy.key_headers.iter().map(HeaderName::as_str).collect::<Vec<_>>(),
            [&policy.not_credentials, policy.fill_as_client],
            [self.has_own_ttl, &self.volatility.cause],
            self.volatility.parameters.iter().map(Source::to_string).collect::<Vec<_>>(),
        ]);
        self.fingerprint = xxhash_rust::xxh3::xxh3_64(definition.to_string().as_bytes());
    }

    fn check_source(&self, source: &Source, node: &Node) -> Result<(), Problem> {
        match source {
            Source::Path(name) if !self.path.parameters().contains(name) => {
                let problem = node.problem(format!("the path {} has no {{{name}}}", self.path));
                Err(problem.fix(match nearest(name, self.path.parameters().iter().map(String::as_str)) {
                    Some(known) => {
                        format!("did you mean {{{known}}}? A query parameter is written {{?{name}}}")
                    }
                    None => format!("add it to the path, or write {{?{name}}} for a query parameter"),
                }))
            }
            Source::Jwt(_) if self.policy.credentials != Credentials::PerUser => Err(node
                .problem(format!(
                    "{source} differs between users, and this route is not cached for each user"
                ))
                .fix("add credentials = \"per_user\" to the route")),
            _ => Ok(()),
        }
    }
}

fn check_route(mut route: Route, table: &Node) -> Result<Route, Problem> {
    let declared = table.get("depends_on");
    if declared.is_none() && route.cache && route.sql.is_none() {
        return Err(table.at("path").problem(format!("the route {} has no `depends_on`", route.path)).fix(
            "list the rows it shows, as in depends_on = [\"products.id = {id}\"]; write [] if only time should \
             expire it, or cache = false",
        ));
    }
    route.infers_dependencies = declared.is_none() && route.cache;
    route.has_own_ttl = table.entries().iter().any(|entry| entry.key == "ttl" && !entry.is_inherited);
    for (dependency, node) in route.depends_on.iter().zip(declared.map_or_default(Node::items)) {
        dependency.sources.iter().try_for_each(|source| route.check_source(source, node))?;
    }
    if let Some(guard) = &route.guard {
        let node = table.at("guard");
        if !route.cache {
            return Err(
                (node.problem("`guard` has no effect with `cache = false`")).fix("remove one of them")
            );
        }
        let unfit = |source: &Source| matches!(source, Source::Response(_) | Source::Jwt(_));
        if guard.sources.is_empty() || guard.sources.iter().any(unfit) {
            return Err((node.problem("a guard must find its row from the path, query, host or a header"))
                .fix("write it as guard = \"products.id = {id}\""));
        }
        guard.sources.iter().try_for_each(|source| route.check_source(source, node))?;
    }
    for source in route.sql.iter().flat_map(|statement| &statement.parameters) {
        route.check_source(source, table.at("sql"))?;
    }
    for (key, needs) in [
        ("guard_response", "guard"),
        ("guard_false_positives", "guard"),
        ("returns", "sql"),
        ("statement_timeout", "sql"),
    ] {
        if let (Some(node), None) = (table.get(key), table.get(needs)) {
            return Err(node
                .problem(format!("`{key}` has no effect without `{needs}`"))
                .fix(format!("add `{needs}`, or remove `{key}`")));
        }
    }
    // A pattern under a misspelt name would leave `eq.7` as the value, and the row's changes would miss it.
    let used = |name: &str| {
        route.path.parameters().iter().any(|known| known == name)
            || route.sources().any(|source| source.is_called(name))
    };
    if let Some(name) = route.params.keys().find(|name| !used(name)) {
        return Err((table.at("params").at(name).problem(format!("nothing on this route reads `{name}`")))
            .fix("name a value as `depends_on` does, without the braces: id, host or \"header.X-Tenant\""));
    }
    Ok(route)
}
