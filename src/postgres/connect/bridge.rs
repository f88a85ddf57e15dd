//! Lets sqlx run statements on a session that this module has opened.
//!
//! sqlx can only open a socket and log in by itself. So it is given a Unix socket of this process's own, where it is
//! greeted as the server greeted us. From then on bytes are copied both ways, unread.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BufMut;
use futures_util::FutureExt;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgSslMode};
use sqlx::{ConnectOptions, PgConnection, PgPool};
use subtle::ConstantTimeEq;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::target::{Session, Startup};
use super::wire::Frame;
use super::{Database, PATIENCE, random_text};
use crate::postgres::Problem;

const AUTHENTICATION_OK: &[u8] = b"R\0\0\0\x08\0\0\0\0";
/// The longest startup message that Postgres takes.
const STARTUP_LIMIT: u32 = 10_000;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Hands a session over to sqlx.
pub async fn connection(session: Session) -> Result<PgConnection, Problem> {
    let bridge = Bridge::new()?;
    let options = bridge.options();
    let answer = async {
        loop {
            let mut client = bridge.accept().await?;
            if bridge.pass.is_shown_by(&mut client).await {
                tokio::spawn(carry(client, session));
                return Ok::<_, Problem>(());
            }
        }
    };
    Ok(tokio::try_join!(options.connect().map(|connection| Ok(connection?)), answer)?.0)
}

/// A pool that opens a session whenever it needs one. The present runtime carries them all.
pub fn pool(pool: PgPoolOptions, database: Database, startup: Startup) -> Result<PgPool, Problem> {
    let bridge = Bridge::new()?;
    let pool = pool.connect_lazy_with(bridge.options());
    let (mut closed, startup) = (pool.close_event(), Arc::new(startup));
    tokio::spawn(async move {
        while let Ok(accepted) = closed.do_until(bridge.accept()).await {
            let Ok(mut client) = accepted else {
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (pass, database, startup) = (bridge.pass.clone(), database.clone(), startup.clone());
            // It goes on when the pool stops waiting, and so finds out whether a host has gone silent.
            tokio::spawn(async move {
                if pass.is_shown_by(&mut client).await {
                    match database.open(&startup).await {
                        Ok(session) => carry(client, session).await,
                        Err(problem) => drop(client.write_all(&error_response(&problem)).await),
                    }
                }
            });
        }
    });
    Ok(pool)
}

struct Bridge {
    listener: UnixListener,
    folder: String,
    pass: Pass,
    _temporary: Option<TempDir>,
}

impl Bridge {
    const PORT: u16 = 5432;

    fn new() -> io::Result<Self> {
        // Linux has sockets that need no file, and so work in a container that is read-only.
        let temporary = (!cfg!(target_os = "linux")).then(TempDir::new).transpose()?;
        let folder = match &temporary {
            Some(folder) => folder.path().display().to_string(),
            None => format!("\0seawall-{}", random_text()?),
        };
        let listener = UnixListener::bind(format!("{folder}/.s.PGSQL.{}", Self::PORT))?;
        Ok(Self { listener, folder, pass: Pass(random_text()?), _temporary: temporary })
    }

    fn options(&self) -> PgConnectOptions {
        let options = PgConnectOptions::new_without_pgpass().socket(&self.folder).port(Self::PORT);
        options.ssl_mode(PgSslMode::Disable).username(&self.pass.0).disable_statement_logging()
    }

    async fn accept(&self) -> io::Result<UnixStream> {
        loop {
            let (client, _) = self.listener.accept().await?;
            if client.peer_cred().is_ok_and(|peer| peer.uid() == nix::unistd::geteuid().as_raw()) {
                return Ok(client);
            }
        }
    }
}

/// Any process can find the socket. Only this one knows the secret that sqlx gives as its user name.
#[derive(Clone)]
struct Pass(String);

impl Pass {
    /// Reads the client's startup message.
    async fn is_shown_by(&self, client: &mut UnixStream) -> bool {
        let read = async {
            let length =
                client.read_u32().await.ok().filter(|length| (8..=STARTUP_LIMIT).contains(length))?;
            let mut message = vec![0; length as usize - 4];
            client.read_exact(&mut message).await.ok().map(|_| message)
        };
        let Ok(Some(message)) = tokio::time::timeout(PATIENCE, read).await else { return false };
        message.split(|byte| *byte == 0).any(|text| text.ct_eq(self.0.as_bytes()).into())
    }
}

/// Ends when either side does. To wait for the other would keep a connection to a frozen server for ever.
async fn carry(mut client: UnixStream, session: Session) {
    let (server, unread) = session.wire.into_parts();
    let greeting = session.greeting.iter().map(Frame::bytes);
    let greeting: Vec<_> = [AUTHENTICATION_OK].into_iter().chain(greeting).chain([&unread[..]]).collect();
    if client.write_all(&greeting.concat()).await.is_err() {
        return;
    }
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), tokio::io::split(server));
    tokio::select! {
        // A server's last words say why it hung up, so they go first.
        biased;
        _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
    }
    let _ = to_server.shutdown().now_or_never();
}

fn error_response(problem: &Problem) -> Vec<u8> {
    let (code, text) = problem.as_refusal();
    let fields = format!("SFATAL\0VFATAL\0C{code}\0M{}\0\0", text.replace('\0', ""));
    let mut message = vec![b'E'];
    message.put_u32(fields.len() as u32 + 4);
    message.put_slice(fields.as_bytes());
    message
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_client_that_knows_the_secret_is_let_in() {
        let bridge = Bridge::new().unwrap();
        for (options, is_let_in) in [(bridge.options().username("postgres"), false), (bridge.options(), true)]
        {
            let answer = async { bridge.pass.is_shown_by(&mut bridge.accept().await.unwrap()).await };
            assert_eq!(tokio::join!(options.connect(), answer).1, is_let_in);
        }
    }
}
