//! Putting the parts together from a config, and running them.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cache::{Memory, Tokens};
use crate::clock::Moment;
use crate::config::Config;
use crate::feed::{self, Ask, Feed};
use crate::fleet::Fleet;
use crate::guard::Guards;
use crate::origin::{self, Admission, Origin};
use crate::proxy::{Core, Findings, Proxy, Traffic};
use crate::reload::Reloader;
use crate::server::{self, Server};
use crate::shadow::Survey;
use crate::sql::SqlRoutes;

pub struct Instance {
    pub proxy: ArcSwap<Proxy>,
    pub core: Arc<Core>,
    pub reloader: Reloader,
    pub started: Moment,
    /// From then on, whatever it lacks makes it degraded and not starting.
    pub has_been_live: AtomicBool,
    /// Cancelled when the instance is told to stop.
    pub stopping: CancellationToken,
    /// Tasks that end soon after that, and that the process waits for.
    pub farewells: TaskTracker,
}

impl Instance {
    /// Serves until `stopping` is cancelled and the requests under way are answered. `beside` runs meanwhile.
    pub async fn run<F>(
        config: Config,
        config_file: PathBuf,
        stopping: CancellationToken,
        beside: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        let server = Server::bind(server::Options::from(&config))?;
        let (core, asks) = core(&config)?;
        let origin = origin(&config, &core)?;
        tracing::info!("listening on {}", config.listen);
        let proxy = Proxy::new(config, core.clone(), origin, None);
        let proxy = ArcSwap::from_pointee(proxy);
        let reloader = Reloader::new(config_file, server.certificate());
        let instance = Arc::new(Self {
            proxy,
            reloader,
            core: core.clone(),
            started: Moment::now(),
            has_been_live: AtomicBool::new(false),
            stopping: stopping.clone(),
            farewells: TaskTracker::new(),
        });

        let drained = CancellationToken::new();
        let following = asks.map(|asks| follow(core.clone(), asks, drained.clone())).transpose()?;
        if let Some(fleet) = core.fleet.clone() {
            tokio::spawn(async move { fleet.tend_store().await });
        }
        let described = instance.clone();
        tokio::spawn(async move { Proxy::follow_statements(&described.proxy).await });
        let handler = {
            let instance = instance.clone();
            move |request, client: &Arc<server::Client>, refusal| {
                instance.proxy.load().handle(request, client, refusal)
            }
        };
        tokio::select! {
            served = tokio::spawn(server.serve(handler, stopping)) => served?,
            failed = beside(instance.clone()) => failed?,
        }
        // Requests need barriers until the last is answered, so the slot is handed over only now.
        drained.cancel();
        instance.farewells.close();
        instance.farewells.wait().await;
        core.shadow.as_ref().inspect(|survey| print_findings(survey, &instance.proxy.load()));
        following.map(|thread| thread.join());
        Ok(())
    }
}

/// What shadow mode has learnt, with the wrong answers last, where they are seen.
fn print_findings(survey: &Survey, proxy: &Proxy) {
    print!("{}", survey.report());
    let routes = || proxy.config.routes.iter().map(|route| &route.path).zip(&proxy.routes);
    for (route, state) in routes() {
        if let widened @ 1.. = state.widened.load(Ordering::Relaxed) {
            println!("{route} widened a dependency to its whole table in {widened} of its fills");
        }
    }
    for (route, state) in routes() {
        if let Findings { checked, mismatches, last: Some(last), .. } = state.audit.findings() {
            println!(
                "{route} would have been wrong in {mismatches} of {checked} hits, last at {:?} in {:?}: \
                 depends_on may lack a table",
                last.json_path, last.path
            );
        }
    }
}

fn core(config: &Config) -> Result<(Arc<Core>, Option<mpsc::Receiver<Ask>>)> {
    let (tokens, guards) = (Tokens::new(), Arc::new(Guards::default()));
    let settings =
        config.postgres.as_ref().map(|postgres| feed::Settings::new(config, postgres)).transpose()?;
    let (feed, asks) = settings.map(|settings| Feed::new(settings, tokens.clone())).unzip();
    let feed = feed.map(Arc::new).inspect(|feed| feed.observe(guards.clone()));
    let fleet = config.redis.as_ref().zip(feed.clone());
    let fleet =
        fleet.map(|(redis, feed)| Fleet::new(&config.name, redis, feed, guards.clone())).transpose()?;
    let core = Core {
        memory: Memory::new(config.cache.memory),
        fleet: fleet.map(Arc::new),
        admission: Arc::new(Admission::new(config.into())),
        sql: config
            .postgres
            .as_ref()
            .zip(feed.clone())
            .map(|(it, feed)| SqlRoutes::new(it, feed))
            .transpose()?,
        traffic: Traffic::default(),
        shadow: config.shadow.then(Default::default),
        tokens,
        feed,
        guards,
    };
    Ok((Arc::new(core), asks))
}

/// The feed has a thread to itself, so that no amount of traffic delays an invalidation.
fn follow(
    core: Arc<Core>,
    mut asks: mpsc::Receiver<Ask>,
    stop: CancellationToken,
) -> Result<std::thread::JoinHandle<()>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let work = async move || {
        let Some(feed) = &core.feed else { return };
        let source = async {
            match &core.fleet {
                Some(fleet) => fleet.run(asks, &stop).await,
                None => tokio::select! {
                    () = feed::run_alone(feed, &mut asks) => {}
                    () = core.guards.build_forever(feed, |_| {}) => {}
                    () = stop.cancelled() => {}
                },
            }
        };
        tokio::select! {
            () = source => {}
            () = feed.ask_forever() => {}
        }
    };
    let run = move || {
        // Requests that wait for a barrier would wait for ever, so a dead feed must take the process with it.
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| runtime.block_on(work()))).is_err() {
            std::process::abort();
        }
        runtime.shutdown_background();
    };
    std::thread::Builder::new().name("feed".into()).spawn(run).context("cannot start the feed's thread")
}

pub fn origin(config: &Config, core: &Core) -> Result<Option<Arc<Origin>>> {
    let new = |origin| Ok(Arc::new(Origin::new(&origin::Options::from(origin), core.admission.clone())?));
    config.origin.as_ref().map(new).transpose()
}
