//! libpq's service file and password file. No message shows a line of either.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::config::Conninfo;

/// Where libpq's usual builds keep the service file that all users share.
const SYSTEM_FOLDERS: [&str; 4] =
    ["/etc/postgresql-common", "/etc/sysconfig/pgsql", "/etc/postgresql", "/etc"];

type Section = Vec<(&'static str, String)>;

/// The parameters of a service, from the user's file or else the system's.
pub fn service(name: &str) -> Result<Section, String> {
    let named = std::env::var_os("PGSERVICEFILE").map(PathBuf::from);
    let own = named.clone().or_else(|| Some(std::env::home_dir()?.join(".pg_service.conf")));
    let folders = match std::env::var_os("PGSYSCONFDIR") {
        Some(folder) => vec![PathBuf::from(folder)],
        None => SYSTEM_FOLDERS.map(PathBuf::from).into(),
    };
    let files = own.into_iter().chain(folders.iter().map(|folder| folder.join("pg_service.conf")));
    for file in files.filter(|file| file.exists() || named.as_ref() == Some(file)) {
        let shown = file.display();
        let text =
            fs::read(&file).map_err(|error| format!("cannot read the service file {shown}: {error}"))?;
        let found = section(&String::from_utf8_lossy(&text), name);
        if let Some(section) = found.map_err(|mistake| format!("in the service file {shown}, {mistake}"))? {
            return Ok(section);
        }
    }
    Err(format!("the service \"{name}\" is in no service file, such as ~/.pg_service.conf or PGSERVICEFILE"))
}

fn section(text: &str, name: &str) -> Result<Option<Section>, String> {
    let lines = text.lines().map(str::trim).zip(1..);
    let mut lines = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let heading = format!("[{name}]");
    if !lines.any(|(line, _)| line.starts_with(&heading)) {
        return Ok(None);
    }
    let parameter = |(line, number): (&str, u32)| {
        if line.starts_with("ldap") {
            return Err(format!("line {number} asks for an LDAP lookup, which seawall does not support"));
        }
        let pair =
            line.split_once('=').and_then(|(name, value)| Some((Conninfo::keyword(name)?, value.into())));
        pair.filter(|(keyword, _)| *keyword != "service")
            .ok_or_else(|| format!("line {number} is not of the form keyword=value"))
    };
    lines.take_while(|(line, _)| !line.starts_with('[')).map(parameter).collect::<Result<_, _>>().map(Some)
}

/// The password on the first line that matches a host, a port, a database and a user. The error says why the file
/// was passed over.
pub fn password(file: &Path, wanted: [&str; 4]) -> Result<Option<Vec<u8>>, String> {
    let Ok(metadata) = fs::metadata(file) else { return Ok(None) };
    let shown = file.display();
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err(format!("{shown} is ignored, because others may read it. Run: chmod 600 {shown}"));
    }
    let text = fs::read(file).map_err(|error| format!("cannot read {shown}: {error}"))?;
    let mut lines = text.split(|byte| *byte == b'\n').filter(|line| !line.starts_with(b"#"));
    Ok(lines.find_map(|line| {
        let mut rest = line.strip_suffix(b"\r").unwrap_or(line);
        for wanted in wanted {
            rest = match (rest.strip_prefix(b"*:"), split_field(rest)) {
                (Some(rest), _) => rest,
                (None, (field, rest)) => rest.filter(|_| field == wanted.as_bytes())?,
            };
        }
        Some(split_field(rest).0)
    }))
}

/// The first field without its escapes, and what follows its colon.
fn split_field(line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let (mut field, mut rest) = (Vec::new(), line.iter());
    while let Some(byte) = rest.next() {
        match byte {
            b':' => return (field, Some(rest.as_slice())),
            b'\\' => field.push(*rest.next().unwrap_or(byte)),
            _ => field.push(*byte),
        }
    }
    (field, None)
}
