//! `seawall remove`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use sqlx::{AssertSqlSafe, PgConnection};

use crate::config::{Config, Redis, quote_identifier};
use crate::feed::{self, fleet_slot};
use crate::fleet;
use crate::postgres::{Database, bounded};

/// Drop seawall's replication slot, publication and Redis keys
///
/// Stop every instance first. It removes only what belongs to the config's `name`, touches no table, and can be
/// run again. A replica identity that you set for seawall stays as it is.
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  seawall remove --dry-run\n  seawall remove --config seawall.toml")]
pub struct Args {
    /// The config that seawall ran with
    #[arg(long, short, value_name = "FILE", env = "SEAWALL_CONFIG", default_value = "seawall.toml")]
    config: PathBuf,
    /// Say what would be removed, changing nothing
    #[arg(long)]
    dry_run: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let config = Config::load(&args.config)?;
    let Some(postgres) = &config.postgres else {
        println!("The config has no [postgres] or [redis], so there is nothing to remove.");
        return Ok(());
    };
    let database = Database::new(postgres.url.expose())?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut sql = database.connect().await?;
        ensure_stopped(&mut sql, &config.name).await?;
        // The slot goes first, since it is what can fill a disk. Neither of the others waits on the other's success.
        args.drop_slot(&mut sql, &fleet_slot(&config.name, &database)).await?;
        let publication = args.drop_publication(&mut sql, &config.name).await;
        let keys = match &config.redis {
            Some(redis) => {
                args.delete_keys(redis, &config.name).await.context("cannot delete the keys in Redis")
            }
            None => Ok(()),
        };
        publication.and(keys)
    })
}

/// A running instance would lose its feed, and then make everything again.
async fn ensure_stopped(sql: &mut PgConnection, name: &str) -> Result<()> {
    let in_use = feed::slots_in_use(sql, name).await?;
    ensure!(
        in_use.is_empty(),
        "seawall is still running, on the slot {}. Stop every instance first; nothing was removed",
        in_use.join(", ")
    );
    Ok(())
}

impl Args {
    fn tell(&self, found: bool, what: &str) {
        match (found, self.dry_run) {
            (false, _) => println!("Not there:    {what}"),
            (true, true) => println!("Would remove: {what}"),
            (true, false) => println!("Removed:      {what}"),
        }
    }

    async fn drop_slot(&self, sql: &mut PgConnection, slot: &str) -> Result<()> {
        let found = feed::drop_slot(sql, slot, self.dry_run).await.with_context(|| {
            format!("cannot drop the slot. Run as a superuser: SELECT pg_drop_replication_slot('{slot}');")
        })?;
        self.tell(found, &format!("replication slot {slot}"));
        Ok(())
    }

    async fn drop_publication(&self, sql: &mut PgConnection, name: &str) -> Result<()> {
        let query = sqlx::query("select from pg_publication where pubname = $1::name").bind(name);
        let found = bounded(query.fetch_optional(&mut *sql)).await?.is_some();
        if found && !self.dry_run {
            let statement = format!("DROP PUBLICATION {}", quote_identifier(name));
            (bounded(sqlx::raw_sql(AssertSqlSafe(statement.as_str())).execute(sql)).await)
                .with_context(|| format!("cannot drop the publication. Run as its owner: {statement};"))?;
        }
        self.tell(found, &format!("publication {name}"));
        Ok(())
    }

    async fn delete_keys(&self, redis: &Redis, name: &str) -> Result<()> {
        let Some(count) = fleet::remove_keys(redis, name, self.dry_run).await? else {
            println!(
                "Left alone:   keys in Redis, which a running fleet of this name on another database is using"
            );
            return Ok(());
        };
        self.tell(
            count > 0,
            &if count > 0 { format!("{count} keys in Redis") } else { "keys in Redis".into() },
        );
        Ok(())
    }
}
