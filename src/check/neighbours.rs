//! Whether Redis and the origin answer.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::report::{Level, Report};
use crate::clock::Moment;
use crate::config::{self, Config, Redis};
use crate::fleet::{Address, Keys, within};
use crate::http::Body;
use crate::origin::{self, Admission, Origin};

const PATIENCE: Duration = Duration::from_secs(5);

/// Any answer at all shows that the address, TLS and protocol are right.
pub async fn origin(settings: &config::Origin) -> Report {
    let ask = async {
        let options = origin::Options { timeout: PATIENCE, ..settings.into() };
        let origin = Origin::new(&options, Arc::new(Admission::new(settings.into())))?;
        anyhow::Ok(origin.send(http::Request::head("/").body(Body::Empty)?).await?)
    };
    let (mut report, url) = (Report::default(), &settings.url);
    match ask.await {
        Ok(_) => report.add(Level::Ok, format!("the origin answers at {url}")),
        Err(error) => {
            report.add(Level::Error, format!("the origin at {url}: {error:#}. Start it, or mend [origin]"))
        }
    }
    report
}

pub async fn redis(config: &Config, redis: &Redis) -> Report {
    let mut report = Report::default();
    let place =
        redis.sentinels.iter().chain(&redis.cluster).chain(&redis.url).map(ToString::to_string).next();
    let place = place.unwrap_or_default();
    match try_redis(config, redis).await {
        Ok(took) if took > redis.timeout => report.add(
            Level::Warning,
            format!("Redis at {place} took {took:.0?} to answer, so requests would go on without it. Raise redis.timeout"),
        ),
        Ok(_) => report.add(Level::Ok, format!("Redis answers at {place}")),
        Err(error) => report.add(Level::Error, format!("Redis at {place}: {error:#}")),
    }
    report
}

/// Uses each kind of command that seawall needs, in a way that stores nothing. Returns the time of a round trip.
async fn try_redis(config: &Config, redis: &Redis) -> Result<Duration> {
    let address = Address::new(redis)?;
    let keys = Keys::new(&config.name, address.database());
    let mut connection = within(PATIENCE, address.connect()).await.context("cannot connect")?;
    let unused = keys.control("check");
    let mut took = Duration::MAX;
    for (need, words) in [
        ("write", &["DEL", &unused][..]),
        ("run scripts", &["EVAL", "return redis.call('TIME')", "1", &unused]),
        ("read streams", &["XLEN", &unused]),
        ("publish", &["PUBLISH", &keys.channel("check"), ""]),
    ] {
        let began = Moment::now();
        let fix = format!(
            "cannot {need}. It must be a master, and the user needs ~{0}:* &{0}:* +@all",
            config.name
        );
        within(PATIENCE, redis::Cmd::new().arg(words).exec_async(&mut connection)).await.context(fix)?;
        took = took.min(began.elapsed());
    }
    Ok(took)
}
