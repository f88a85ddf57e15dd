use std::time::Duration;

use seawall::demo::free_port;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

/// A TCP relay to a loopback port, which can drop all traffic without closing anything.
pub struct Relay {
    pub port: u16,
    state: watch::Sender<State>,
}

#[derive(Clone, Copy)]
struct State {
    target: u16,
    is_cut: bool,
    /// How often it has been cut. A connection from before a cut stays dead, as behind a firewall that forgot it.
    cuts: u32,
    hang_ups: u32,
    delay: Duration,
}

impl Relay {
    pub async fn to(target: u16) -> Self {
        let relay = Self {
            port: free_port().unwrap(),
            state: watch::Sender::new(State {
                target,
                is_cut: false,
                cuts: 0,
                hang_ups: 0,
                delay: Duration::ZERO,
            }),
        };
        let (listener, state) =
            (TcpListener::bind(("127.0.0.1", relay.port)).await.unwrap(), relay.state.subscribe());
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let born = *state.borrow();
                let Ok(server) = TcpStream::connect(("127.0.0.1", born.target)).await else { continue };
                let _ = (client.set_nodelay(true), server.set_nodelay(true));
                let ((client_in, client_out), (server_in, server_out)) =
                    (client.into_split(), server.into_split());
                for (from, to) in [(client_in, server_out), (server_in, client_out)] {
                    let (pumping, mut state) = (pump(from, to, state.clone(), born), state.clone());
                    tokio::spawn(async move {
                        tokio::select! {
                            () = pumping => {}
                            Ok(_) = state.wait_for(|state| state.hang_ups > born.hang_ups) => {}
                        }
                    });
                }
            }
        });
        relay
    }

    pub fn cut(&self) {
        self.state.send_modify(|state| (state.is_cut, state.cuts) = (true, state.cuts + 1));
    }

    /// Lets new connections through again.
    pub fn mend(&self) {
        self.state.send_modify(|state| state.is_cut = false);
    }

    /// Sends new connections elsewhere, as a name does after a failover.
    pub fn retarget(&self, target: u16) {
        self.state.send_modify(|state| state.target = target);
    }

    /// Holds traffic up for this long in each direction.
    pub fn delay(&self, delay: Duration) {
        self.state.send_modify(|state| state.delay = delay);
    }

    /// Closes the connections that are open.
    pub fn hang_up(&self) {
        self.state.send_modify(|state| state.hang_ups += 1);
    }
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    mut state: watch::Receiver<State>,
    born: State,
) {
    let mut buffer = vec![0; 16 * 1024];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        let delay = state.borrow().delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let is_alive = !born.is_cut && state.borrow().cuts == born.cuts;
        if is_alive && to.write_all(&buffer[..length]).await.is_err() {
            return;
        }
    }
    // A close gets through only once the link is back.
    let _ = state.wait_for(|state| !state.is_cut).await;
}
