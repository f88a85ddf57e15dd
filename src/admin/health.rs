//! Whether the instance keeps its promises at full speed, and if not, why.

use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::Serialize;

use crate::cache::{Basis, ShapeId};
use crate::config::Route;
use crate::feed::Plan;
use crate::fleet::FleetStatus;
use crate::guard::GuardStatus;
use crate::instance::Instance;
use crate::postgres::Problem;
use crate::proxy::{Core, Proxy, RouteState};
use crate::sql::Unknown;

/// How long an instance that has met no problem counts as starting.
const START: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Serialize, strum::Display, strum::IntoStaticStr, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Starting,
    Live,
    Degraded,
}

pub struct Health {
    pub state: State,
    pub reason: Option<String>,
    /// What each route lacks, in the config's order.
    pub routes: Vec<Option<String>>,
}

/// Something that keeps a route from being live.
enum Lack {
    /// It comes by itself in a normal start.
    Awaited(String),
    Problem(String),
}

impl Lack {
    fn text(&self) -> String {
        let (Self::Awaited(text) | Self::Problem(text)) = self;
        text.clone()
    }
}

impl Health {
    pub fn of(instance: &Instance, proxy: &Proxy, fleet: Option<&FleetStatus>) -> Self {
        let (core, routes) = (&instance.core, proxy.config.routes.iter().zip(&proxy.routes));
        let lacks: Vec<_> = routes.map(|(route, state)| route_lack(core, route, state)).collect();
        let trouble = core.feed.as_ref().and_then(|feed| feed.report(|report| report.trouble.clone()));
        let trouble = trouble.map(Lack::Problem);
        let redis = fleet.and_then(redis_lack);

        let all = || trouble.iter().chain(&redis).chain(lacks.iter().flatten());
        let worst = all().find(|lack| matches!(lack, Lack::Problem(_))).or(all().next());
        let has_been_live = instance.has_been_live.fetch_or(worst.is_none(), Ordering::Relaxed);
        let state = match worst {
            None => State::Live,
            Some(Lack::Awaited(_)) if !has_been_live && instance.started.elapsed() < START => State::Starting,
            Some(_) => State::Degraded,
        };
        let routes = lacks.iter().map(|lack| lack.as_ref().map(Lack::text)).collect();
        Self { state, reason: worst.map(Lack::text), routes }
    }
}

fn redis_lack(fleet: &FleetStatus) -> Option<Lack> {
    let why = format!("Redis: {}", fleet.redis_problem.as_ref()?);
    let is_connecting = fleet.redis_failures == 0 && fleet.role != "alone";
    Some(if is_connecting { Lack::Awaited(why) } else { Lack::Problem(why) })
}

fn route_lack(core: &Core, route: &Route, state: &RouteState) -> Option<Lack> {
    match core.sql.as_ref().and_then(|sql| sql.lack(route)) {
        Some(Unknown::NotAsked) => {
            return Some(Lack::Awaited("asking Postgres what the statement reads".into()));
        }
        Some(Unknown::Problem(why)) => return Some(Lack::Problem(why)),
        None => {}
    }
    let feed = core.feed.as_ref().filter(|_| route.cache && route.dependencies().next().is_some())?;
    let (plan, heartbeat) = (feed.plan(), feed.barriers.progress.heartbeat.get());
    if let Some(lack) =
        route.dependencies().find_map(|dependency| shape_lack(&plan, ShapeId::of(&dependency.shape)))
    {
        return Some(lack);
    }
    let confirmed = state
        .watch
        .as_ref()
        .is_none_or(|watch| matches!(watch.basis(), Basis::Covered(it) if it.includes(heartbeat)));
    if !confirmed || heartbeat.elapsed() > route.policy.max_staleness {
        return Some(Lack::Awaited("the feed has not confirmed that it is caught up".into()));
    }
    let key = &route.guard.as_ref()?.shape;
    let shape = state.guard.as_ref()?.shape;
    match (state.misread(), core.guards.get(shape).map(|guard| guard.status())) {
        (Some(why), _) => Some(Lack::Problem(why.clone())),
        (_, Some(GuardStatus { ready: true, .. })) => None,
        (_, Some(GuardStatus { problem: Some(why), .. })) => Some(Lack::Problem(why)),
        (_, None) if plan.shapes.get(&shape)?.types.is_empty() => Some(Lack::Problem(format!(
            "{key} cannot be guarded: it is a view, a generated column, or of a type with no canonical form. Remove `guard`"
        ))),
        _ => Some(Lack::Awaited(format!("the guard on {key} is being built"))),
    }
}

fn shape_lack(plan: &Plan, shape: ShapeId) -> Option<Lack> {
    match plan.shapes.get(&shape) {
        None => Some(Lack::Awaited(
            "waiting for the feed to start, which waits for transactions that are already open".into(),
        )),
        Some(followed) => followed.generation.clone().err().map(|why| {
            let is_usual = why == Problem::Settling.to_string();
            if is_usual { Lack::Awaited(why) } else { Lack::Problem(why) }
        }),
    }
}
