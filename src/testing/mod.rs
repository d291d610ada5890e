//! A throwaway Postgres, for tests, benchmarks and demos. Needs the feature `testing`, and Unix.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use sqlx_bulkhead::{Bulkhead, Config, WorkloadConfig, testing::Postgres};
//!
//! let postgres = Postgres::start().await?;
//! let config = Config::builder().url(postgres.url()).workload("app", WorkloadConfig::new(2)).build()?;
//! let pool = Bulkhead::connect(config).await?.pool("app")?;
//! assert_eq!(sqlx::query_scalar::<_, i32>("select 1").fetch_one(&pool).await?, 1);
//! # Ok(()) }
//! ```

mod binaries;

use std::{
    fmt,
    fs::{self, File},
    io::{self, Read},
    net::{Ipv4Addr, TcpListener},
    os::unix::{
        fs::{PermissionsExt, chown},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, Uid, User},
};
use sqlx::{Connection, PgConnection};
use tokio::time::sleep;

const READY_WITHIN: Duration = Duration::from_secs(60);

/// Creates the cluster, then cleans up when its input closes. That happens however this process
/// ends, even by SIGKILL, which no destructor would survive.
const CLEANUP_SCRIPT: &str = r#"
trap '' INT TERM HUP PIPE
"$1/initdb" -D "$2/data" -U postgres -A password --pwfile "$2/password" -E UTF8 --locale C --no-sync
echo $? > "$2/status.new" && mv "$2/status.new" "$2/status"
read -r _
"$1/pg_ctl" stop -D "$2/data" -m immediate
rm -rf "$2"
"#;

/// A Postgres server on loopback, with a random password and no durability. It is stopped and its
/// folder removed when this is dropped, or when the process ends in any way.
pub struct Postgres {
    binaries: PathBuf,
    folder: PathBuf,
    /// Postgres refuses to run as root.
    user: Option<User>,
    password: String,
    port: u16,
    settings: Vec<String>,
    cleanup: Child,
    server: Option<Child>,
}

impl Postgres {
    /// Starts one from the installed binaries. Where there are none, the `testing-download`
    /// feature fetches them.
    ///
    /// # Errors
    /// Says what to install, or quotes the server's log.
    pub async fn start() -> io::Result<Self> {
        Self::start_with(&[]).await
    }

    /// Like [`start`](Self::start), with server settings such as `"max_connections=20"`.
    ///
    /// # Errors
    /// As [`start`](Self::start).
    pub async fn start_with(settings: &[&str]) -> io::Result<Self> {
        let binaries = binaries::find().await?;
        let user = Uid::effective()
            .is_root()
            .then(|| User::from_name("nobody")?.ok_or(nix::Error::ENOENT))
            .transpose()?;
        let mut random = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        let password = format!("{:032x}", u128::from_ne_bytes(random));

        // Root's own temporary folder may be closed to `nobody`.
        let is_open = |path: &PathBuf| {
            path.metadata().is_ok_and(|meta| meta.permissions().mode() & 0o003 == 0o003)
        };
        let parent = Some(std::env::temp_dir())
            .filter(|path| user.is_none() || is_open(path))
            .unwrap_or("/tmp".into());
        let folder = tempfile::Builder::new()
            .prefix("bulkhead-postgres-")
            .permissions(fs::Permissions::from_mode(0o700))
            .tempdir_in(parent)?;
        fs::write(folder.path().join("password"), &password)?;
        let mut cleanup = command(Path::new("/bin/sh"), folder.path(), user.as_ref())?;
        if let Some(user) = &user {
            for path in [&folder.path().join("password"), folder.path()] {
                chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw()))?;
            }
        }
        let cleanup = cleanup
            .args(["-c", CLEANUP_SCRIPT, "cleanup"])
            .arg(&binaries)
            .arg(folder.path())
            .stdin(Stdio::piped())
            .spawn()?;
        let settings = settings.iter().map(|&setting| setting.to_owned()).collect();
        let mut postgres = Self {
            binaries,
            folder: folder.keep(),
            user,
            password,
            port: 0,
            settings,
            cleanup,
            server: None,
        };

        postgres.initialized().await?;
        // Another process may take the port between our choosing it and the server's binding it.
        let mut tries = 3;
        loop {
            postgres.port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
            tries -= 1;
            match postgres.resume().await {
                Err(error) if tries > 0 && error.to_string().contains("could not bind") => {}
                result => return result.map(|()| postgres),
            }
        }
    }

    /// The superuser's URL, for the database `postgres`.
    pub fn url(&self) -> String {
        format!("postgres://postgres:{}@127.0.0.1:{}/postgres", self.password, self.port)
    }

    /// Its port on 127.0.0.1.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its data directory.
    pub fn data_dir(&self) -> PathBuf {
        self.folder.join("data")
    }

    /// Shuts the server down in Postgres's fast mode, keeping its data.
    ///
    /// # Errors
    /// If it cannot be signalled.
    pub async fn stop(&mut self) -> io::Result<()> {
        self.signal(Signal::SIGINT).await
    }

    /// Kills the postmaster with SIGKILL, keeping its data.
    ///
    /// # Errors
    /// If it cannot be signalled.
    pub async fn crash(&mut self) -> io::Result<()> {
        self.signal(Signal::SIGKILL).await
    }

    /// Starts a stopped or crashed server again, on the same port.
    ///
    /// # Errors
    /// Quotes the server's log.
    pub async fn resume(&mut self) -> io::Result<()> {
        let give_up = Instant::now() + READY_WITHIN;
        while Instant::now() < give_up {
            let server = match self.server.take() {
                Some(server) => server,
                None => self.spawn()?,
            };
            if self.server.insert(server).try_wait()?.is_some() {
                self.server = None;
                // After a crash, the old backends have to notice it and leave first.
                if !self.log().contains("shared memory block") {
                    break;
                }
                File::create(self.folder.join("log"))?;
            } else if let Ok(Ok(connection)) =
                tokio::time::timeout(READY_WITHIN / 10, PgConnection::connect(&self.url())).await
            {
                return connection.close().await.map_err(io::Error::other);
            }
            sleep(Duration::from_millis(20)).await;
        }
        Err(io::Error::other(format!("Postgres did not start:\n{}", self.log())))
    }

    fn spawn(&self) -> io::Result<Child> {
        let port = format!("port={}", self.port);
        let ours = [
            "listen_addresses=127.0.0.1",
            &port,
            "unix_socket_directories=",
            "fsync=off",
            "max_connections=300",
        ];
        let settings = ours.into_iter().chain(self.settings.iter().map(String::as_str));
        let mut server =
            command(&self.binaries.join("postgres"), &self.folder, self.user.as_ref())?;
        server
            .arg("-D")
            .arg(self.data_dir())
            .args(settings.flat_map(|setting| ["-c", setting]))
            .spawn()
    }

    async fn initialized(&self) -> io::Result<()> {
        let give_up = Instant::now() + READY_WITHIN;
        while Instant::now() < give_up {
            match fs::read_to_string(self.folder.join("status")) {
                Ok(status) if status.trim() == "0" => return Ok(()),
                Ok(_) => break,
                Err(_) => sleep(Duration::from_millis(10)).await,
            }
        }
        Err(io::Error::other(format!("initdb failed:\n{}", self.log())))
    }

    async fn signal(&mut self, signal: Signal) -> io::Result<()> {
        if let Some(server) = &mut self.server {
            kill(Pid::from_raw(server.id().cast_signed()), signal)?;
            while server.try_wait()?.is_none() {
                sleep(Duration::from_millis(5)).await;
            }
        }
        self.server = None;
        Ok(())
    }

    fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.folder.join("log")).unwrap_or_default()).into_owned()
    }
}

/// In a process group of its own, so that Ctrl-C lets us drain before the server goes.
fn command(program: &Path, folder: &Path, user: Option<&User>) -> io::Result<Command> {
    let log = File::options().create(true).append(true).open(folder.join("log"))?;
    let mut command = Command::new(program);
    command
        .current_dir("/")
        .env("LC_ALL", "C")
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    if let Some(user) = user {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    Ok(command)
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(server) = &mut self.server {
            let _ = kill(Pid::from_raw(server.id().cast_signed()), Signal::SIGQUIT);
            let _ = server.wait();
        }
        // This closes its input first.
        let _ = self.cleanup.wait();
    }
}

impl fmt::Debug for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Postgres").field("port", &self.port).finish_non_exhaustive()
    }
}
