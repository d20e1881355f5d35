//! One endpoint on each core, all on one port.

use std::{
    fmt, io,
    net::{self, SocketAddr},
    sync::Arc,
    thread::JoinHandle,
    time::Duration,
};

use quinn::{AsyncUdpSocket, Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use qxdp_quic::{
    Keyring, NetworkStack, ResetKey, Router, Threads, allowed_cores, bind_group, random,
};
use qxdp_udp::Interface;

use crate::{ConnectionIds, IdRotation, XdpSocket, reset_key};

/// Runs one `quinn::Endpoint` for each of an interface's [workers](crate::Builder::workers).
///
/// Each has a thread, which is pinned on Linux, a current-thread runtime and its share of the queues. A connection
/// stays with its worker when its client's address changes, because its IDs name the worker. If a
/// worker ends, the others take over its queues.
///
/// ```no_run
/// # fn run(config: quinn::ServerConfig) -> Result<(), Box<dyn std::error::Error>> {
/// let nic = quinn_xdp::Interface::builder("eth0").workers(4).open()?;
/// let workers = quinn_xdp::Workers::bind(&nic, "[::]:4433".parse()?)?;
/// let threads = workers.spawn(config, |_worker, endpoint| async move {
///     while let Some(incoming) = endpoint.accept().await {
///         tokio::spawn(async move { incoming.await });
///     }
/// })?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct Workers {
    nic: Interface,
    /// For each address, one for each worker. An older process with more workers leaves more.
    sockets: Vec<Vec<net::UdpSocket>>,
    ids: IdRotation,
    id_lifetime: Option<Duration>,
    config: EndpointConfig,
    cores: Vec<usize>,
    chosen: ChosenKeys,
    stack: NetworkStack,
    sharing: Option<Box<dyn Sharing>>,
}

/// What the caller has set. The rest may come from an older process.
#[derive(Default)]
pub(crate) struct ChosenKeys {
    pub(crate) connection_ids: bool,
    pub(crate) resets: Option<[u8; 64]>,
}

impl fmt::Debug for ChosenKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ChosenKeys")
    }
}

/// Lets the workers share their ports with other processes.
pub(crate) trait Sharing: fmt::Debug + Send + Sync {
    /// Settles the keys before any endpoint is made, and returns the one for stateless resets.
    fn agree_on_keys(&self, keyring: &Keyring, chosen: &ChosenKeys) -> io::Result<[u8; 64]>;

    /// Makes one socket for an endpoint out of its worker's. `port` is the index of its address.
    fn share(
        &self,
        port: usize,
        worker: u8,
        sockets: Vec<XdpSocket>,
        router: Router,
    ) -> Arc<dyn AsyncUdpSocket>;
}

impl Workers {
    /// Binds the port. This needs no runtime, and is the last step that can need a capability.
    pub fn bind(nic: &Interface, address: SocketAddr) -> io::Result<Self> {
        Self::bind_all(nic, &[address])
    }

    /// Binds several addresses, for [`spawn_all`](Self::spawn_all).
    ///
    /// `[::]` leaves IPv4 alone if an IPv4 address in the list has the same port.
    pub fn bind_all(nic: &Interface, addresses: &[SocketAddr]) -> io::Result<Self> {
        let groups = addresses.iter().map(|&address| bind_group(nic, address, addresses));
        Self::on(nic, groups.collect::<io::Result<_>>()?, None)
    }

    pub(crate) fn on(
        nic: &Interface,
        sockets: Vec<Vec<net::UdpSocket>>,
        sharing: Option<Box<dyn Sharing>>,
    ) -> io::Result<Self> {
        if sockets.is_empty() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "there is no address to bind"));
        }
        Ok(Self {
            nic: nic.clone(),
            sockets,
            ids: IdRotation::new(ConnectionIds::random()?),
            id_lifetime: None,
            config: reset_key::endpoint_config()?,
            cores: allowed_cores()?,
            chosen: ChosenKeys::default(),
            stack: NetworkStack::current()?,
            sharing,
        })
    }

    /// The address and port that were bound, or the first of them.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.sockets[0][0].local_addr()
    }

    /// Each address and port that was bound, in order.
    pub fn local_addrs(&self) -> io::Result<Vec<SocketAddr>> {
        self.sockets.iter().map(|sockets| sockets[0].local_addr()).collect()
    }

    /// Sets the connection IDs, for a load balancer. By default they have a random key.
    pub fn connection_ids(mut self, ids: ConnectionIds) -> Self {
        self.chosen.connection_ids = true;
        self.ids.start_with(ids);
        self
    }

    /// A handle that changes the connection IDs once the workers run.
    pub fn id_rotation(&self) -> IdRotation {
        self.ids.clone()
    }

    /// Has each connection replace its IDs at this interval, of at least 100 ms. By default it
    /// keeps them.
    ///
    /// Open connections then follow a [rotation](IdRotation::rotate), so that a load balancer can
    /// forget the old key.
    pub fn id_lifetime(mut self, lifetime: Duration) -> Self {
        self.id_lifetime = Some(lifetime.max(Duration::from_millis(100)));
        self
    }

    /// Sets the secret behind stateless resets, which is random by default.
    ///
    /// With the same secret and [connection IDs](Self::connection_ids) as before a crash, a server
    /// can tell its old clients at once that their connections are gone. Each endpoint's key also
    /// depends on its address, and on Linux on the network namespace and the boot, so that no
    /// other endpoint can end its connections. Off Linux, give each host its own secret.
    pub fn reset_key(mut self, key: [u8; 64]) -> Self {
        self.chosen.resets = Some(key);
        self
    }

    /// Sets each endpoint's configuration, apart from its connection ID generator and its
    /// [reset key](Self::reset_key).
    pub fn endpoint_config(mut self, config: EndpointConfig) -> Self {
        self.config = config;
        self
    }

    /// Deals the workers to these cores in turn. With none, they are not pinned.
    ///
    /// The default is the cores that this thread may run on.
    pub fn cores(mut self, cores: impl IntoIterator<Item = usize>) -> Self {
        self.cores = cores.into_iter().collect();
        self
    }

    /// Starts the threads. Each runs `work`, with its number and endpoint, to its end.
    ///
    /// Call it outside any tokio runtime.
    pub fn spawn<F, W>(
        self,
        config: ServerConfig,
        work: F,
    ) -> io::Result<Vec<JoinHandle<W::Output>>>
    where
        F: Fn(usize, Endpoint) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        if self.sockets.len() > 1 {
            let problem = "several addresses are bound: use `spawn_all`";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        self.spawn_all(config, move |worker, mut endpoints| work(worker, endpoints.remove(0)))
    }

    /// Like [`spawn`](Self::spawn), but each worker gets an endpoint for each address, in order.
    pub fn spawn_all<F, W>(
        self,
        config: ServerConfig,
        work: F,
    ) -> io::Result<Vec<JoinHandle<W::Output>>>
    where
        F: Fn(usize, Vec<Endpoint>) -> W + Send + Sync + 'static,
        W: Future<Output: Send + 'static>,
    {
        let count = self.nic.workers();
        let threads = Threads::new(count, self.cores)?;
        let resets = ResetKey::new(match &self.sharing {
            Some(sharing) => sharing.agree_on_keys(self.ids.keyring(), &self.chosen)?,
            None => self.chosen.resets.map_or_else(random, Ok)?,
        });
        let mut prepared = vec![Vec::new(); count];
        for (port, sockets) in self.sockets.into_iter().enumerate() {
            let mut dealt: Vec<Vec<_>> = (0..count).map(|_| Vec::new()).collect();
            for (index, socket) in sockets.into_iter().enumerate() {
                dealt[index % count].push(socket);
            }
            for (worker, (sockets, endpoints)) in dealt.into_iter().zip(&mut prepared).enumerate() {
                let _entered = threads.enter(worker);
                let adopt = |socket| {
                    // A NIC picks the queue by address and port, so a client that migrates arrives
                    // at another worker, whose endpoint would answer with a reset.
                    let mut router = self.ids.router();
                    let options =
                        self.nic.socket().quic(true).worker(worker).shared(self.sharing.is_some());
                    let socket =
                        options.steer(move |datagram| router.worker(datagram)).adopt(socket)?;
                    Ok(XdpSocket::new(socket))
                };
                let mut sockets: Vec<_> =
                    sockets.into_iter().map(adopt).collect::<io::Result<_>>()?;
                let socket = match &self.sharing {
                    Some(sharing) => sharing.share(port, worker as u8, sockets, self.ids.router()),
                    None => Arc::new(sockets.remove(0)),
                };
                let (mut endpoint_config, generator) =
                    (self.config.clone(), self.ids.generator(worker as u8, self.id_lifetime)?);
                endpoint_config.cid_generator(move || Box::new(generator.clone()));
                let key =
                    resets.for_endpoint(&self.stack, socket.local_addr()?, self.ids.keyring());
                endpoint_config.reset_key(reset_key::signer(key));
                let (config, runtime) = (Some(config.clone()), Arc::new(TokioRuntime));
                endpoints.push(Endpoint::new_with_abstract_socket(
                    endpoint_config,
                    config,
                    socket,
                    runtime,
                )?);
            }
        }
        threads.spawn(&self.nic, prepared, work)
    }
}
