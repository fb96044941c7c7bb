use std::{
    fs::{self, File, TryLockError},
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

/// A data directory that this process alone uses. The lock ends with the process, however that ends.
pub struct DataDir {
    pub path: PathBuf,
    _lock: File,
    _temporary: Option<tempfile::TempDir>,
}

impl DataDir {
    /// Without a path, uses a temporary directory that is removed on drop.
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let temporary = path.is_none().then(tempfile::tempdir).transpose()?;
        let path = path.or(temporary.as_ref().map(tempfile::TempDir::path)).expect("one of the two").to_owned();
        let lock = create_directory(&path).and_then(|()| File::create(path.join("lock")));
        let lock = lock.with_context(|| format!("cannot use {} as the data directory", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock, _temporary: temporary }),
            Err(TryLockError::WouldBlock) => {
                bail!(
                    "another jobspine is using the data directory {}; stop it, or pass another --data-dir",
                    path.display()
                )
            }
            Err(TryLockError::Error(error)) => Err(error).context("locking the data directory"),
        }
    }
}

/// A new directory gets a `.gitignore`, because it will hold keys.
fn create_directory(path: &Path) -> std::io::Result<()> {
    if path.exists() {
        return Ok(());
    }
    fs::create_dir_all(path)?;
    fs::write(path.join(".gitignore"), "*\n")
}

/// Writes a file that only its owner can read, and is replaced atomically.
pub fn write_private(path: &Path, contents: &str) -> Result<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("it has no parent directory")?)?;
        file.write_all(contents.as_bytes())?;
        anyhow::Ok(file.persist(path).map(drop)?)
    };
    write().with_context(|| format!("writing {}", path.display()))
}
