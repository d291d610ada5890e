//! A loopback TCP proxy that counts round trips and fakes a bad network.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU16, AtomicU64, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

pub struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    target: AtomicU16,
    links: Mutex<Vec<Arc<Link>>>,
    connects: AtomicUsize,
    round_trips: AtomicUsize,
    connect_delay_us: AtomicU64,
    delay_us: AtomicU64,
    dark: AtomicBool,
    dropped: AtomicBool,
}

struct Link {
    client: TcpStream,
    server: TcpStream,
    is_control: AtomicBool,
    silent: AtomicBool,
    replied: AtomicBool,
    ended: AtomicBool,
}

impl Proxy {
    pub fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), shared: Arc::default() };
        proxy.retarget(target);
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !shared.dropped.load(SeqCst))
            {
                let shared = shared.clone();
                thread::spawn(move || shared.serve(client));
            }
        });
        proxy
    }

    /// Sends new connections elsewhere, as a DNS change does.
    pub fn retarget(&self, target: u16) {
        self.shared.target.store(target, SeqCst);
    }

    /// On workloads' connections. A control connection's do not count.
    pub fn round_trips(&self) -> usize {
        self.shared.round_trips.load(SeqCst)
    }

    pub fn connects(&self) -> usize {
        self.shared.connects.load(SeqCst)
    }

    pub fn delay_connects(&self, delay: Duration) {
        self.shared.connect_delay_us.store(delay.as_micros() as u64, SeqCst);
    }

    pub fn delay_round_trips(&self, delay: Duration) {
        self.shared.delay_us.store(delay.as_micros() as u64, SeqCst);
    }

    /// The workloads' open connections carry nothing ever again, and neither end is told.
    pub fn silence_workloads(&self) {
        self.each(|link| {
            link.silent.store(!link.is_control.load(SeqCst) || link.silent.load(SeqCst), SeqCst)
        });
    }

    /// While dark, every connection, open or new, goes silent for good.
    pub fn set_dark(&self, dark: bool) {
        self.shared.dark.store(dark, SeqCst);
        self.each(|link| link.silent.store(dark || link.silent.load(SeqCst), SeqCst));
    }

    /// Closes both ends of the open connections.
    pub fn cut(&self) {
        self.each(Link::end);
    }

    fn each(&self, act: impl Fn(&Link)) {
        self.shared.links.lock().unwrap().iter().for_each(|link| act(link));
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.dropped.store(true, SeqCst);
        self.cut();
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}

impl Shared {
    fn serve(&self, client: TcpStream) -> std::io::Result<()> {
        self.connects.fetch_add(1, SeqCst);
        thread::sleep(Duration::from_micros(self.connect_delay_us.load(SeqCst)));
        let server = TcpStream::connect(("127.0.0.1", self.target.load(SeqCst)))?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let silent = self.dark.load(SeqCst).into();
        let link = Arc::new(Link {
            client,
            server,
            silent,
            is_control: false.into(),
            replied: true.into(),
            ended: false.into(),
        });
        self.links.lock().unwrap().push(link.clone());
        thread::scope(|scope| {
            scope.spawn(|| self.pump(&link, false));
            self.pump(&link, true);
        });
        self.links.lock().unwrap().retain(|other| !Arc::ptr_eq(other, &link));
        Ok(())
    }

    fn pump(&self, link: &Link, outbound: bool) {
        let (mut from, mut to) =
            if outbound { (&link.client, &link.server) } else { (&link.server, &link.client) };
        let (mut buffer, mut is_first) = ([0; 16 * 1024], outbound);
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            let bytes = &buffer[..length];
            if std::mem::take(&mut is_first) {
                link.is_control.store(bytes.windows(8).any(|w| w == b":control"), SeqCst);
            }
            while link.silent.load(SeqCst) && !link.ended.load(SeqCst) {
                thread::sleep(Duration::from_millis(50));
            }
            if link.replied.swap(!outbound, SeqCst) && outbound {
                self.round_trips.fetch_add(usize::from(!link.is_control.load(SeqCst)), SeqCst);
                thread::sleep(Duration::from_micros(self.delay_us.load(SeqCst)));
            }
            if length == 0 || to.write_all(bytes).is_err() {
                return link.end();
            }
        }
    }
}

impl Link {
    fn end(&self) {
        self.ended.store(true, SeqCst);
        let _ = self.client.shutdown(Shutdown::Both);
        let _ = self.server.shutdown(Shutdown::Both);
    }
}
