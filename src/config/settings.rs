//! Every setting outside a route.

use std::fmt::Write;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use ipnet::IpNet;

use super::address::{LISTEN, Listen, NETWORK, ORIGIN_URL, OriginUrl, SOCKET};
use super::document::Node;
use super::error::Problem;
use super::kinds::{Cores, FILE, FLAG, List, Optional, Parsed, Text, count, size, table, time};
use super::paths::Paths;
use super::rate_limit::RateLimit;
use super::route::{GuardResponse, Policy, Route};
use super::secret::{PostgresUrl, REDIS_URL, Secret, Token};
use super::section::{Section, Setting, defaults, section};

section! {
    /// A whole config, checked.
    pub struct Config {
        /// Where clients connect.
        listen: Listen = LISTEN, default "127.0.0.1:8080";
        /// Threads that serve requests. By default, one for each core available.
        workers: usize = Cores(count("1", "1024"));
        /// Names the publication, the replication slot and the Redis keys.
        name: String = NAME, default "seawall";
        /// The load balancers whose `X-Forwarded-For` is believed.
        trusted_proxies: Vec<IpNet> = List(NETWORK), default [];
        /// Logs one line for each request.
        access_log: bool = FLAG, default false;
        /// A rate limit on the whole API.
        rate_limit: Option<RateLimit> = Optional(table::<RateLimit>());
        /// Serves HTTPS instead of HTTP.
        tls: Option<Tls> = Optional(table::<Tls>());
        /// Limits on clients.
        limits: Limits = table::<Limits>(), default {};
        /// The server for status, metrics and purges.
        admin: Admin = table::<Admin>(), default {};
        /// The API behind seawall. Optional if every route is a SQL route.
        origin: Option<Origin> = Optional(table::<Origin>());
        /// The database to follow. Optional if no route depends on a table and there is no `[redis]`.
        postgres: Option<Postgres> = Optional(table::<Postgres>());
        /// Joins instances into a fleet. Without it an instance stands alone.
        redis: Option<Redis> = Optional(table::<Redis>());
        /// The memory tier.
        cache: Cache = table::<Cache>(), default {};
        /// What each route has unless it says otherwise.
        defaults: Policy = table::<Policy>(), default {};
        /// What to cache, each written as `[[route]]`.
        routes as "route": Vec<Route> = List(table::<Route>());
    }
    derived {
        /// The routes' paths, compiled.
        paths: Paths,
        /// Set by `--shadow`, at the start only.
        shadow: bool,
    }
    check check_config;
}

section! {
    pub struct Tls {
        /// The certificate chain, in PEM.
        cert: PathBuf = FILE;
        /// The private key, in PEM.
        key: PathBuf = FILE;
    }
}

section! {
    pub struct Limits {
        /// The most that a request's line and headers may take.
        max_header_bytes: u64 = size("8KiB", "1MiB"), default "64KiB";
        /// The longest path and query.
        max_url_bytes: u64 = size("256B", "63KiB"), default "16KiB";
        /// Client connections open at once.
        max_connections: usize = count::<usize>("1", "10000000"), default 50000;
        /// How long a client's connection may sit idle. Keep it above the load balancer's.
        idle_timeout: Duration = time("100ms", "24h"), default "620s";
        /// How long a client may take over a request's headers.
        header_timeout: Duration = time("100ms", "1h"), default "30s";
        /// How long requests may take to finish at shutdown.
        drain_timeout: Duration = time("0s", "1h"), default "25s";
    }
}

section! {
    pub struct Admin {
        /// Where the admin server listens. Any address but loopback needs `token`.
        listen: SocketAddr = SOCKET, default "127.0.0.1:9180";
        /// The bearer token for everything but `/healthz`, `/readyz` and `/metrics`. The dashboard asks for it.
        token: Option<Secret> = Optional(Token);
    }
    check check_admin;
}

section! {
    pub struct Origin {
        /// Where requests go.
        url: OriginUrl = ORIGIN_URL;
        /// How long to wait for a response's headers.
        timeout: Duration = time("10ms", "24h"), default "30s";
        /// How long to wait for a connection.
        connect_timeout: Duration = time("10ms", "10m"), default "5s";
        /// Cache fills at once. The rest queue.
        max_concurrency: usize = count::<usize>("1", "1000000"), default 128;
        /// Other requests that may wait for the origin's headers at once.
        max_passthrough: usize = count::<usize>("1", "1000000"), default 1024;
        /// Requests that may queue. Any more get a backup copy or a 503 at once.
        max_queue: usize = count::<usize>("0", "10000000"), default 10000;
        /// How long a request may queue before it gets a backup copy or a 503.
        queue_timeout: Duration = time("0s", "1h"), default "5s";
        /// Speaks HTTP/2 to the origin.
        http2: bool = FLAG, default false;
        /// Certificates to trust for an https origin, in PEM.
        ca_file: Option<PathBuf> = Optional(FILE);
        /// Sends the client's `Host`. If false, sends the one in `url`.
        preserve_host: bool = FLAG, default true;
    }
}

section! {
    pub struct Postgres {
        /// The primary, reached directly and not through a pooler. See [Connecting to Postgres](connecting.md).
        url: Secret = PostgresUrl;
        /// The standbys that the origin reads from. A change is applied once they have all replayed it.
        replicas: Vec<Secret> = List(PostgresUrl), default [];
        /// Standbys that the origin never reads, such as a delayed one, by `application_name`. `*` matches any text.
        ignore_standbys: Vec<String> = List(Text), default [];
        /// The most connections on which each instance runs SQL routes. One more watches slow statements.
        sql_connections: u32 = count::<u32>("1", "1000"), default 10;
        /// The most WAL that seawall's slot may hold back. Past it the slot is made anew, and the cache starts afresh.
        max_retained_wal: u64 = size("1MiB", "16TiB"), default "4GiB";
    }
}

section! {
    pub struct Redis {
        /// The server. With `sentinels`, it gives only the master's credentials, TLS and database.
        url: Option<Secret> = Optional(REDIS_URL);
        /// Some nodes of a Redis Cluster, in place of `url`.
        cluster: Vec<Secret> = List(REDIS_URL), default [];
        /// The sentinels that know where `master` is.
        sentinels: Vec<Secret> = List(REDIS_URL), default [];
        /// The name under which the sentinels watch the master.
        master: Option<String> = Optional(Text);
        /// Certificates to trust for TLS, in PEM.
        ca_file: Option<PathBuf> = Optional(FILE);
        /// How long a request waits for Redis before it goes on without.
        timeout: Duration = time("1ms", "1m"), default "50ms";
        /// The largest body stored in Redis. Larger ones stay in memory only.
        max_body: u64 = size("0B", "256MiB"), default "256KiB";
        /// The most that entries may take in Redis. By default, a third of what `maxmemory` leaves free, up to 1GiB.
        memory: Option<u64> = Optional(size("64KiB", "16TiB"));
    }
    check check_redis;
}

section! {
    pub struct Cache {
        /// The most that cached responses may take in each instance.
        memory: u64 = size("64KiB", "16TiB"), default "256MiB";
        /// The largest body that is cached. Larger ones stream through.
        max_body: u64 = size("1B", "1GiB"), default "8MiB";
        /// How many responses one URL may have by `Vary`.
        max_variants: usize = count::<usize>("1", "4096"), default 32;
        /// How long after a change its entries are dropped once more, for an origin that reads from a lagging replica.
        second_delete: Duration = time("0s", "10m"), default "500ms";
        /// Part of every key. Set it to the application's release, so that a deploy starts afresh.
        version: String = Text, default "";
    }
}

impl Default for Admin {
    fn default() -> Self {
        defaults("{}")
    }
}

impl Origin {
    /// The defaults, around a URL that stands for none.
    pub fn unset() -> Self {
        defaults("{ url = 'http://origin.invalid' }")
    }
}

/// How to reach Redis.
#[derive(Clone, Copy, Debug)]
pub enum Topology<'a> {
    Single(&'a Secret),
    Cluster(&'a [Secret]),
    Sentinel { sentinels: &'a [Secret], master: &'a str, url: Option<&'a Secret> },
}

impl Redis {
    pub fn topology(&self) -> Topology<'_> {
        match (&self.master, &self.url) {
            (Some(master), url) => {
                Topology::Sentinel { sentinels: &self.sentinels, master, url: url.as_ref() }
            }
            (None, Some(url)) => Topology::Single(url),
            (None, None) => Topology::Cluster(&self.cluster),
        }
    }
}

const NAME: Parsed<String> = Parsed("1 to 32 lowercase letters, digits and underscores", |text| {
    let fits = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
    if (1..=32).contains(&text.len()) && text.bytes().all(fits) {
        Ok(text.to_owned())
    } else {
        Err(format!("Postgres would not take {text:?} as the name of a replication slot"))
    }
});

fn check_admin(admin: Admin, table: &Node) -> Result<Admin, Problem> {
    if admin.token.is_none() && !admin.listen.ip().is_loopback() {
        return Err((table.at("listen").problem("anyone who reaches this address could purge the cache"))
            .fix("add token = \"${SEAWALL_ADMIN_TOKEN}\" to [admin], or listen on 127.0.0.1"));
    }
    Ok(admin)
}

fn check_redis(redis: Redis, table: &Node) -> Result<Redis, Problem> {
    let (cluster, sentinels) = (!redis.cluster.is_empty(), !redis.sentinels.is_empty());
    let problem = if cluster && (sentinels || redis.url.is_some()) {
        table.at("cluster").problem("`cluster` cannot be combined with `url` or `sentinels`")
    } else if sentinels != redis.master.is_some() {
        table
            .at(if sentinels { "sentinels" } else { "master" })
            .problem("`sentinels` and `master` need each other")
    } else if !cluster && !sentinels && redis.url.is_none() {
        table.problem("[redis] does not say where Redis is")
    } else {
        return Ok(redis);
    };
    Err(problem.fix("give `url`, or `cluster`, or `sentinels` and `master`"))
}

fn check_config(mut config: Config, root: &Node) -> Result<Config, Problem> {
    let tables = root.get("route").map_or_default(Node::items);
    let add_postgres = "add [postgres] with url = \"${DATABASE_URL}\"";
    let add_origin = "add [origin] with url = \"http://127.0.0.1:3000\", or wherever the API listens";
    if config.origin.is_none() && config.routes.is_empty() {
        return Err(root.problem("there is no [origin] to send requests to").fix(add_origin));
    }
    for (route, table) in config.routes.iter_mut().zip(tables) {
        if config.origin.is_none() && route.sql.is_none() {
            return Err(table
                .at("path")
                .problem("this route has no `sql`, and there is no [origin]")
                .fix(add_origin));
        }
        if config.postgres.is_none() && (route.sql.is_some() || route.dependencies().next().is_some()) {
            return Err(table
                .at("path")
                .problem("this route needs a database, and there is no [postgres]")
                .fix(add_postgres));
        }
        route.finish(&config.defaults);
    }
    if config.postgres.is_none() && config.redis.is_some() {
        return Err(root
            .at("redis")
            .problem("a fleet picks its leader through Postgres, and there is no [postgres]")
            .fix(add_postgres));
    }
    config.paths = Paths::new(&config.routes).map_err(|(index, message)| {
        let problem = tables.get(index).unwrap_or(root).at("path").problem(message);
        problem.fix("remove one, or tell them apart with `query`, putting the route without it last")
    })?;
    Ok(config)
}

/// Each table of settings: its name in the reference page, where it is in a file, and what it holds.
fn sections() -> [(&'static str, &'static str, Vec<Setting>); 12] {
    [
        ("top", "at the top of the file, above every [section]", Config::settings()),
        ("tls", "in [tls]", Tls::settings()),
        ("limits", "in [limits]", Limits::settings()),
        ("admin", "in [admin]", Admin::settings()),
        ("origin", "in [origin]", Origin::settings()),
        ("postgres", "in [postgres]", Postgres::settings()),
        ("redis", "in [redis]", Redis::settings()),
        ("cache", "in [cache]", Cache::settings()),
        ("route", "in a [[route]]", Route::settings()),
        ("defaults", "in [defaults] or a [[route]]", Policy::settings()),
        ("guard_response", "in `guard_response`", GuardResponse::settings()),
        ("rate_limit", "in `rate_limit`", RateLimit::settings()),
    ]
}

/// The places where `key` means something.
pub(super) fn homes_of(key: &str) -> Vec<&'static str> {
    let has_key = |settings: &[Setting]| settings.iter().any(|setting| setting.name == key);
    sections().into_iter().filter(|(_, _, settings)| has_key(settings)).map(|(_, place, _)| place).collect()
}

/// Every setting, as a Markdown table for each section.
pub fn reference() -> Vec<(&'static str, String)> {
    let render = |settings: Vec<Setting>| {
        let mut table = "| Setting | Default | Takes | Meaning |\n|---|---|---|---|\n".to_owned();
        for Setting { name, accepts, default, required, help } in settings {
            let default = match default {
                None if required => "required".to_owned(),
                None | Some("{}") => String::new(),
                Some(default) => format!("`{default}`"),
            };
            let _ = writeln!(table, "| `{name}` | {default} | {accepts} | {} |", help.trim());
        }
        table
    };
    sections().into_iter().map(|(name, _, settings)| (name, render(settings))).collect()
}
