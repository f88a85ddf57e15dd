//! Connections to Redis, whether it stands alone, is watched by sentinels, or is a cluster.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use arc_swap::ArcSwapOption;
use redis::aio::{ConnectionLike, MultiplexedConnection};
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, IntoConnectionInfo, Pipeline,
    ProtocolVersion, PushInfo, PushKind, RedisError, RedisFuture, RedisResult, TlsCertificates, Value,
};
use tokio::sync::Mutex;

use crate::clock::Moment;
use crate::config::{self, Secret, Topology};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Where Redis is, and how to log in.
pub struct Address {
    /// The server, the cluster's first nodes, or the sentinels.
    nodes: Vec<ConnectionInfo>,
    kind: Kind,
    root_certificates: Option<Vec<u8>>,
}

enum Kind {
    Single,
    Cluster,
    Sentinel { master: String, login: Box<ConnectionInfo> },
}

#[derive(Clone)]
pub enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

type Listener = Arc<dyn Fn(Vec<u8>) + Send + Sync>;

impl Address {
    pub fn new(redis: &config::Redis) -> anyhow::Result<Self> {
        // RESP3 carries published messages on the same connection as commands.
        let parse = |url: &str| -> anyhow::Result<ConnectionInfo> {
            let info = url.into_connection_info().context("a URL in [redis] is not valid")?;
            let settings = info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3);
            let tcp = info.tcp_settings().clone().set_nodelay(true);
            Ok(info.set_redis_settings(settings).set_tcp_settings(tcp))
        };
        let (urls, kind) = match redis.topology() {
            Topology::Single(url) => (std::slice::from_ref(url), Kind::Single),
            Topology::Cluster(urls) => (urls, Kind::Cluster),
            Topology::Sentinel { sentinels, master, url } => {
                let login = Box::new(parse(url.map_or("redis://master", Secret::expose))?);
                (sentinels, Kind::Sentinel { master: master.into(), login })
            }
        };
        let read = |path| std::fs::read(path).context("cannot read redis.ca_file");
        Ok(Self {
            nodes: urls.iter().map(|url| parse(url.expose())).collect::<Result<_, _>>()?,
            kind,
            root_certificates: redis.ca_file.as_ref().map(read).transpose()?,
        })
    }

    pub fn database(&self) -> i64 {
        match &self.kind {
            Kind::Sentinel { login, .. } => login.redis_settings().db(),
            Kind::Single | Kind::Cluster => self.nodes[0].redis_settings().db(),
        }
    }

    pub async fn connect(&self) -> RedisResult<Connection> {
        Box::pin(self.connect_with(Arc::new(drop))).await
    }

    /// Callers set their own deadlines: the library's would cut blocking reads short.
    async fn connect_with(&self, listener: Listener) -> RedisResult<Connection> {
        let on_push = move |mut push: PushInfo| {
            if let (PushKind::Message, Some(Value::BulkString(message))) = (push.kind, push.data.pop()) {
                listener(message);
            }
            Ok::<_, ()>(())
        };
        let node = match &self.kind {
            Kind::Single => self.nodes[0].clone(),
            Kind::Sentinel { master, login } => self.find_master(master, login).await?,
            Kind::Cluster => {
                let mut cluster =
                    ClusterClient::builder(self.nodes.clone()).use_protocol(ProtocolVersion::RESP3);
                if let Some(certificates) = self.certificates(&self.nodes[0]) {
                    cluster = cluster.certs(certificates);
                }
                let cluster =
                    cluster.connection_timeout(CONNECT_TIMEOUT).response_timeout(5 * CONNECT_TIMEOUT);
                let cluster = cluster.tcp_settings(self.nodes[0].tcp_settings().clone());
                let cluster = cluster.retries(2).min_retry_wait(1).max_retry_wait(10).push_sender(on_push);
                return Ok(Connection::Cluster(cluster.build()?.get_async_connection().await?));
            }
        };
        let options = AsyncConnectionConfig::new().set_connection_timeout(Some(CONNECT_TIMEOUT));
        let options =
            options.set_response_timeout(None).set_pipeline_buffer_size(1024).set_push_sender(on_push);
        Ok(Connection::Single(
            self.client(node)?.get_multiplexed_async_connection_with_config(&options).await?,
        ))
    }

    /// Takes the first answer. The order is random, so that a sentinel that is behind is got past by trying again.
    async fn ask_sentinels(&self, master: &str) -> RedisResult<(String, u16)> {
        let ask = async |sentinel: ConnectionInfo| {
            let mut sentinel = self.client(sentinel)?.get_multiplexed_async_connection().await?;
            let mut question = redis::cmd("SENTINEL");
            question.arg("get-master-addr-by-name").arg(master);
            question.query_async::<Option<(String, u16)>>(&mut sentinel).await
        };
        let mut sentinels = self.nodes.clone();
        fastrand::shuffle(&mut sentinels);
        let mut failure = std::io::Error::other(format!("no sentinel knows {master}")).into();
        for sentinel in sentinels {
            match within(CONNECT_TIMEOUT, ask(sentinel)).await {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    async fn find_master(&self, master: &str, login: &ConnectionInfo) -> RedisResult<ConnectionInfo> {
        let (host, port) = self.ask_sentinels(master).await?;
        Ok(login.clone().set_addr(match login.addr().clone() {
            ConnectionAddr::TcpTls { insecure, tls_params, .. } => {
                ConnectionAddr::TcpTls { host, port, insecure, tls_params }
            }
            _ => ConnectionAddr::Tcp(host, port),
        }))
    }

    fn client(&self, node: ConnectionInfo) -> RedisResult<Client> {
        match self.certificates(&node) {
            Some(certificates) => Client::build_with_tls(node, certificates),
            None => Client::open(node),
        }
    }

    fn certificates(&self, node: &ConnectionInfo) -> Option<TlsCertificates> {
        let root_cert =
            self.root_certificates.clone().filter(|_| matches!(node.addr(), ConnectionAddr::TcpTls { .. }));
        root_cert.is_some().then_some(TlsCertificates { client_tls: None, root_cert })
    }
}

impl Connection {
    pub async fn subscribe(&mut self, channel: &str) -> RedisResult<()> {
        match self {
            Self::Single(connection) => connection.subscribe(channel).await,
            Self::Cluster(connection) => connection.subscribe(channel).await,
        }
    }
}

impl ConnectionLike for Connection {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        match self {
            Self::Single(connection) => connection.req_packed_command(command),
            Self::Cluster(connection) => connection.req_packed_command(command),
        }
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        all: &'a Pipeline,
        offset: usize,
        count: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        match self {
            Self::Single(connection) => connection.req_packed_commands(all, offset, count),
            Self::Cluster(connection) => connection.req_packed_commands(all, offset, count),
        }
    }

    fn get_db(&self) -> i64 {
        match self {
            Self::Single(connection) => connection.get_db(),
            Self::Cluster(connection) => connection.get_db(),
        }
    }
}

/// A connection that is made when needed, and made anew after any failure: the server behind it may have been
/// demoted or cut off without closing it.
pub struct Link {
    address: Arc<Address>,
    subscription: Option<(String, Listener)>,
    current: ArcSwapOption<Connection>,
    connecting: Mutex<()>,
}

impl Link {
    pub fn new(address: &Arc<Address>) -> Self {
        Self {
            address: address.clone(),
            subscription: None,
            current: ArcSwapOption::empty(),
            connecting: Mutex::new(()),
        }
    }

    pub fn listening(self, channel: String, listener: impl Fn(Vec<u8>) + Send + Sync + 'static) -> Self {
        Self { subscription: Some((channel, Arc::new(listener))), ..self }
    }

    pub fn current(&self) -> Option<Connection> {
        self.current.load().as_deref().cloned()
    }

    pub fn reset(&self) {
        self.current.store(None);
    }

    /// Runs commands within `limit`, connecting first if need be.
    pub async fn run<T, F>(&self, limit: Duration, commands: impl FnOnce(Connection) -> F) -> RedisResult<T>
    where
        F: Future<Output = RedisResult<T>>,
    {
        let connection = match self.current() {
            Some(connection) => connection,
            None => within(3 * CONNECT_TIMEOUT, Box::pin(self.connect())).await?,
        };
        within(limit, commands(connection)).await.inspect_err(|_| self.reset())
    }

    /// Times the deletion of `key`, which a demoted server refuses and a full one does not.
    pub async fn probe(&self, key: &str, limit: Duration) -> RedisResult<Duration> {
        let delete = |mut redis| async move {
            let began = Moment::now();
            redis::cmd("DEL").arg(key).exec_async(&mut redis).await?;
            Ok(began.elapsed())
        };
        self.run(limit, delete).await
    }

    async fn connect(&self) -> RedisResult<Connection> {
        let _alone = self.connecting.lock().await;
        if let Some(connection) = self.current() {
            return Ok(connection);
        }
        let connection = match &self.subscription {
            None => self.address.connect().await?,
            Some((channel, listener)) => {
                let mut connection = self.address.connect_with(listener.clone()).await?;
                connection.subscribe(channel).await?;
                connection
            }
        };
        self.current.store(Some(Arc::new(connection.clone())));
        Ok(connection)
    }
}

/// Whether Redis answered with one of these error codes. `error.code()` would miss it in a pipeline.
pub fn has_code(error: &RedisError, codes: &[&str]) -> bool {
    let refusals = error.clone().into_server_errors().unwrap_or_default();
    refusals.iter().any(|(_, refusal)| codes.contains(&refusal.code()))
}

pub async fn within<T>(limit: Duration, commands: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    let late = |_| RedisError::from(std::io::Error::new(std::io::ErrorKind::TimedOut, "no answer in time"));
    tokio::time::timeout(limit, commands).await.map_err(late)?
}
