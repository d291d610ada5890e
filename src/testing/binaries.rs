//! Finding Postgres's programs.

use std::{
    env, fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use nix::unistd::Uid;

/// Where Debian, Red Hat and Homebrew put them: a folder, and how each version's name starts.
const PLACES: [(&str, &str); 5] = [
    ("/usr/lib/postgresql", ""),
    ("/usr", "pgsql-"),
    ("/opt/homebrew/opt", "postgresql"),
    ("/usr/local/opt", "postgresql"),
    ("/home/linuxbrew/.linuxbrew/opt", "postgresql"),
];

const INSTALL: &str = "install Postgres (`apt install postgresql`, `dnf install postgresql-server` or \
                       `brew install postgresql`), or put its `initdb` on PATH";

/// The folder that holds `initdb`, `pg_ctl` and `postgres`.
pub(super) async fn find() -> io::Result<PathBuf> {
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect::<Vec<_>>();
    let mut candidates = on_path.into_iter().chain(PLACES.into_iter().flat_map(versions));
    match candidates
        .find_map(|folder| folder.canonicalize().ok().filter(|folder| is_usable(folder)))
    {
        Some(folder) => Ok(folder),
        None => download().await.map_err(|why| {
            io::Error::new(
                io::ErrorKind::NotFound,
                format!("found no Postgres, and {why}; {INSTALL}"),
            )
        }),
    }
}

/// Newest first.
fn versions((parent, prefix): (&str, &str)) -> Vec<PathBuf> {
    let names = fs::read_dir(parent)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(|name| name.starts_with(prefix)).collect();
    names.sort_by_key(|name| {
        name.trim_start_matches(|c: char| !c.is_ascii_digit()).parse::<u32>().ok()
    });
    names.iter().rev().map(|name| Path::new(parent).join(name).join("bin")).collect()
}

fn is_usable(folder: &Path) -> bool {
    let open_to_all =
        |path: &Path| path.metadata().is_ok_and(|meta| meta.permissions().mode() & 0o001 != 0);
    // As root we run them as `nobody`, who cannot get into root's home.
    ["initdb", "pg_ctl", "postgres"].iter().all(|program| folder.join(program).is_file())
        && (!Uid::effective().is_root() || folder.ancestors().all(open_to_all))
}

#[cfg(not(feature = "testing-download"))]
async fn download() -> Result<PathBuf, String> {
    Err("the `testing-download` feature is off".to_owned())
}

#[cfg(feature = "testing-download")]
async fn download() -> Result<PathBuf, String> {
    use postgresql_embedded::{PostgreSQL, Settings};

    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    let failed = |error: &dyn std::fmt::Display| format!("downloading one failed ({error})");

    let mut settings = Settings::new();
    // It made a folder for a password file, which it would leave behind.
    settings.password_file.parent().map(fs::remove_dir);
    settings.password_file = settings.data_dir.join("password");
    if Uid::effective().is_root() {
        settings.installation_dir = "/var/cache/sqlx-bulkhead".into();
    }
    // With this in place it only installs. Its own initdb would fail as root.
    fs::write(settings.data_dir.join("postgresql.conf"), "").map_err(|error| failed(&error))?;
    let mut installer = PostgreSQL::new(settings);
    installer.setup().await.map_err(|error| failed(&error))?;
    Ok(installer.settings().binary_dir())
}
