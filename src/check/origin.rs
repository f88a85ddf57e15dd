//! Whether the origin answers.

use std::sync::Arc;
use std::time::Duration;

use super::report::{Level, Report};
use crate::config;
use crate::http::Body;
use crate::origin::{self, Admission, Origin};

const PATIENCE: Duration = Duration::from_secs(5);

/// Any answer at all shows that the address, TLS and protocol are right.
pub async fn check(settings: &config::Origin) -> Report {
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
