//! `seawall demo`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::demo::{Backends, LocalPostgres, LocalRedis, Proxy, Shop, free_port};

/// Try seawall on a throwaway database and a sample shop
///
/// Starts Postgres, Redis if it is installed, the shop's API and the proxy, all on 127.0.0.1, and prints
/// what to try. Ctrl-C stops them and removes their files. For any port, 0 picks a free one.
#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    /// The proxy's port
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The port of the dashboard, /status and /metrics
    #[arg(long, value_name = "PORT", default_value_t = 9180)]
    admin_port: u16,
    /// The port of the shop's API
    #[arg(long, value_name = "PORT", default_value_t = 3000)]
    api_port: u16,
    /// The port of Postgres
    #[arg(long, value_name = "PORT", default_value_t = 0)]
    postgres_port: u16,
    /// Run without Redis
    #[arg(long)]
    no_redis: bool,
    /// Start everything but the proxy, to run your own config or another cache in front of the shop
    #[arg(long)]
    no_proxy: bool,
    /// When ready, print the addresses as one line of JSON instead of the tour
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    shop: ShopArgs,
    #[command(subcommand)]
    part: Option<Part>,
}

#[derive(clap::Args)]
struct ShopArgs {
    /// How many products a new shop has
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000_000))]
    products: u32,
    /// Hold each of the API's answers this long, as a slow application would
    #[arg(long, value_name = "TIME", default_value = "0ms", value_parser = humantime::parse_duration)]
    delay: Duration,
}

#[derive(clap::Subcommand)]
enum Part {
    /// Serve only the shop's API, on a database of yours in which it creates the shop's tables
    Api {
        /// The database to create the shop's tables in
        // Never from DATABASE_URL, which is likely to name a real one.
        #[arg(long, value_name = "URL")]
        database_url: String,
        /// Where to listen
        #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:3000")]
        listen: SocketAddr,
        #[command(flatten)]
        shop: ShopArgs,
    },
}

pub fn run(args: Args) -> Result<()> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut hangup = signal(SignalKind::hangup())?;
        // Dropping the demo, at whatever step it has reached, stops its servers. Ctrl-C reaches them too,
        // so signals come first: their exit is then no failure.
        tokio::select! {
            biased;
            _ = interrupt.recv() => Ok(()),
            _ = terminate.recv() => Ok(()),
            _ = hangup.recv() => Ok(()),
            result = async {
                match &args.part {
                    Some(Part::Api { database_url, listen, shop }) => api(database_url, *listen, shop).await,
                    None => demo(&args).await,
                }
            } => result,
        }
    })
}

async fn api(database_url: &str, listen: SocketAddr, args: &ShopArgs) -> Result<()> {
    let shop = Shop::open(database_url, args.products).await?;
    let listener = TcpListener::bind(listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    tracing::info!("the shop's API is at http://{}", listener.local_addr()?);
    shop.serve(listener, args.delay).await
}

async fn demo(args: &Args) -> Result<()> {
    // Every port is held until all are chosen, so that a clash shows before anything starts.
    let api = listen(args.api_port, "--api-port").await?;
    let postgres_port = listen(args.postgres_port, "--postgres-port").await?;
    let front = match args.no_proxy {
        true => None,
        false => {
            let (proxy, admin) =
                (listen(args.port, "--port").await?, listen(args.admin_port, "--admin-port").await?);
            Some((proxy.local_addr()?, admin.local_addr()?))
        }
    };
    let port = postgres_port.local_addr()?.port().to_string();
    drop(postgres_port);

    eprintln!("Starting Postgres and stocking the shop with {} products...", args.shop.products);
    // With a cap on the WAL that a slot may keep, seawall uses a durable one.
    let settings = [("port", &*port), ("shared_buffers", "256MB"), ("max_slot_wal_keep_size", "2GB")];
    let postgres = LocalPostgres::start_with_password(&settings).await?;
    let shop = Shop::open(&format!("{}?sslmode=disable", postgres.url()), args.shop.products).await?;
    let redis = match !args.no_redis && LocalRedis::is_installed() {
        true => Some(
            LocalRedis::start_with_password(&["--maxmemory", "512mb", "--maxmemory-policy", "allkeys-lru"])
                .await?,
        ),
        false => None,
    };
    let backends = Backends {
        origin: format!("http://{}", api.local_addr()?),
        postgres: postgres.url(),
        redis: redis.as_ref().map(LocalRedis::url),
    };

    let proxy = async {
        let proxy = match front {
            Some((listen, admin)) => Some(Proxy::start(listen, admin, &backends).await?),
            None => None,
        };
        announce(args.json, front, &backends, &postgres.program("psql"));
        match proxy {
            Some(mut proxy) => Err(proxy.failure().await),
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        result = shop.serve(api, args.shop.delay) => result,
        result = proxy => result,
    }
}

async fn listen(port: u16, flag: &str) -> Result<TcpListener> {
    let port = if port == 0 { free_port()? } else { port };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
    listener.with_context(|| {
        format!("cannot use port {port}: choose another with {flag}, or a free one with {flag} 0")
    })
}

fn announce(as_json: bool, front: Option<(SocketAddr, SocketAddr)>, backends: &Backends, psql: &Path) {
    let Backends { origin, postgres, redis } = backends;
    let (proxy, admin) =
        front.map(|(proxy, admin)| (format!("http://{proxy}"), format!("http://{admin}"))).unzip();
    if as_json {
        let addresses = json!({
            "proxy": proxy, "admin": admin, "origin": origin, "postgres": postgres, "redis": redis, "psql": psql,
        });
        return println!("{addresses}");
    }
    println!("\nThe demo is ready.\n");
    let parts = [
        ("seawall", proxy.as_ref()),
        ("Dashboard", admin.as_ref()),
        ("Shop API", Some(origin)),
        ("Postgres", Some(postgres)),
        ("Redis", redis.as_ref()),
    ];
    for (name, url) in parts {
        println!("  {name:<10} {}", url.map_or("not started", String::as_str));
    }
    if let Some(proxy) = proxy {
        println!("{}", tour(&proxy, postgres, psql));
    }
    println!("\nCtrl-C stops everything and removes its files.");
}

fn tour(proxy: &str, postgres: &str, psql: &Path) -> String {
    let seawall = std::env::args().next().unwrap_or_default();
    let url = if proxy.ends_with(":8080") { String::new() } else { format!(" --url {proxy}") };
    let psql = psql.display();
    format!(
        "
In another terminal, ask twice. Cache-Status shows a miss, then a hit:

  curl -i {proxy}/products/1

Change the row behind the API's back, and ask again. The new price is there at once:

  {psql} {postgres} -c 'update products set price_cents = 1 where id = 1'

Ask for ten products that do not exist. The guard learns the API's answer from eight, and then gives it itself:

  curl -I '{proxy}/products/9999999[0-9]'

Compare the load on the API with and without seawall:

  {seawall} load zipf{url}

Also served: /products?category=7, /products/1/reviews, /categories, /orders/1 and /orders/1/lines/2."
    )
}
