//! Settles what to load and how, from the arguments and from whether the demo answers.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName, HeaderValue};
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Executor, SqlSafeStr};

use super::{Args, Scenario};
use crate::load::{Client, Keys, Pace, Plan, Server, Target, Template, Write, Writes};
use crate::postgres::{Database, Problem};

impl Scenario {
    /// The path and the writes that show this scenario on the demo.
    fn on_demo(self) -> (&'static str, Option<Pace>) {
        match self {
            Self::HotKey => ("/prices/{key}", Some(Pace::PerSecond(2.0))),
            Self::MassExpiry => ("/offers/{key}", None),
            Self::Zipf => ("/products/{key}", Some(Pace::Share(0.002))),
            Self::MissingKeys | Self::Replay => ("/products/{key}", None),
        }
    }
}

pub async fn plan(args: &Args) -> Result<Plan> {
    let target = url(&args.url, "--url")?;
    let origin = args.origin.as_ref().map(|origin| url(origin, "--origin")).transpose()?;
    let client = Client::new(headers(&args.header)?, args.timeout);

    let unreachable =
        |server: &Server| format!("cannot reach {server}: start `seawall demo`, or check the URL");
    let mut demo = None;
    for Target { server, .. } in std::iter::once(&target).chain(&origin) {
        demo = client.connection(server).demo_stats().await.with_context(|| unreachable(server))?;
    }
    // An answer may point the load at another port of this machine, but never at another host.
    let demo_api = demo.as_ref().filter(|_| target.server.is_loopback());
    let origin = (origin.map(|origin| origin.server))
        .or(demo_api.map(|demo| Server { tls: false, port: demo.api_port, ..target.server.clone() }))
        .filter(|origin| *origin != target.server);
    let api = demo.is_some().then(|| origin.clone().unwrap_or(target.server.clone()));

    let (demo_path, demo_pace) = args.scenario.on_demo();
    let path = match &target.path {
        Some(path) => path.clone(),
        None => Template::new(if demo.is_some() { demo_path } else { "/" })?,
    };
    ensure!(
        path.has_key() || matches!(args.scenario, Scenario::HotKey | Scenario::Replay),
        "{} needs {{key}} in --url, as in {}/items/{{key}}",
        args.scenario,
        target.server
    );
    let keys = keys(args, demo.and_then(|demo| demo.products.try_into().ok()))?;

    // The demo's own writes change products, which says nothing of any other path.
    let own_api = api.clone().filter(|_| target.path.is_none());
    let pace = args.writing.writes.or(demo_pace.filter(|_| own_api.is_some())).filter(|pace| !pace.is_zero());
    let writes = match pace {
        Some(pace) => {
            ensure!(
                path.has_key() || args.scenario != Scenario::Replay,
                "to write during a replay, show with {{key}} in --url where the paths hold their keys"
            );
            let default = match own_api {
                Some(api) => (api, Template::new("/products/{key}")?),
                None => (target.server.clone(), path.clone()),
            };
            Some(Writes { pace, write: write(args, default).await?, purge: args.writing.purge })
        }
        None => None,
    };

    let servers = match origin.filter(|_| !args.no_compare) {
        Some(origin) => vec![("origin alone", origin), ("through the cache", target.server)],
        None => vec![("result", target.server)],
    };
    Ok(Plan {
        scenario: args.scenario.to_string(),
        duration: args.duration.unwrap_or(Duration::from_secs(if keys.limit().is_some() { 600 } else { 10 })),
        version_at: format!("/{}", args.writing.version_field.replace('.', "/")),
        max_staleness: args.writing.max_staleness,
        connections: args.connections,
        rate: args.rate,
        counter: api,
        servers,
        client,
        keys,
        path,
        writes,
    })
}

fn keys(args: &Args, in_demo: Option<u32>) -> Result<Keys> {
    ensure!((0.0..=10.0).contains(&args.skew), "--skew must be from 0 to 10");
    let count = |default: u32| args.keys.unwrap_or(default.min(in_demo.unwrap_or(default)).max(1));
    Ok(match (args.scenario, &args.file) {
        (Scenario::Replay, Some(file)) => Keys::replay(file, args.repeat)?,
        (Scenario::HotKey, None) => Keys::Sweep(1),
        (Scenario::MissingKeys, None) => Keys::Missing,
        (Scenario::MassExpiry, None) => Keys::Sweep(count(2_000).into()),
        (Scenario::Zipf, None) => Keys::zipf(count(20_000), args.skew),
        _ => anyhow::bail!("only replay takes a file; a URL goes after --url"),
    })
}

async fn write(args: &Args, (server, path): (Server, Template)) -> Result<Write> {
    let writing = &args.writing;
    if let (Some(statement), Some(database_url)) = (&writing.write_sql, &writing.database_url) {
        let database = Database::new(database_url).context("--database-url is not valid")?;
        let pool =
            PgPoolOptions::new().max_connections(8).test_before_acquire(false).acquire_timeout(args.timeout);
        let database = database.pool(pool, &[("application_name", "seawall load")])?;
        database.acquire().await.map_err(Problem::from).context("cannot connect to --database-url")?;
        let key = [<i64 as sqlx::Type<sqlx::Postgres>>::type_info()];
        let prepared = database.prepare_with(AssertSqlSafe(statement.as_str()).into_sql_str(), &key);
        let prepared = tokio::time::timeout(args.timeout, prepared).await;
        prepared.context("the database is not answering")?.context("--write-sql is not valid")?;
        return Ok(Write::Sql { database, statement: statement.clone() });
    }
    let (server, path) = match writing.write_url.as_ref().map(|to| url(to, "--write-url")).transpose()? {
        Some(to) => (to.server, to.path.unwrap_or(path)),
        None => (server, path),
    };
    Ok(Write::Http { method: writing.write_method.clone(), server, path, body: writing.write_body.clone() })
}

/// URLs and headers are parsed here and not by clap, whose errors would repeat a password.
fn url(text: &str, flag: &str) -> Result<Target> {
    text.parse::<Target>().with_context(|| format!("{flag} is not valid"))
}

fn headers(lines: &[String]) -> Result<HeaderMap> {
    let parse = |line: &String| {
        let (name, value) = line.split_once(':')?;
        Some((HeaderName::try_from(name.trim()).ok()?, HeaderValue::try_from(value.trim()).ok()?))
    };
    lines.iter().map(|line| parse(line).context("--header takes 'Name: value'")).collect()
}
