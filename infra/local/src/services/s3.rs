//! S3 on the file system, with atomic conditional writes.

use std::{
    fs,
    hash::{BuildHasher, RandomState},
    io,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, anyhow};
use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
};
use http::{Method, StatusCode};
use percent_encoding::percent_decode_str;
use s3s::{
    auth::SimpleAuth,
    service::{S3Service, S3ServiceBuilder},
};
use tokio::sync::RwLock;

use super::{ACCESS_KEY, BUCKET};

const LOCK_COUNT: usize = 1024;

struct Emulator {
    service: S3Service,
    /// The emulator checks `If-None-Match` and then writes, so without a lock several writers would succeed.
    key_locks: Box<[RwLock<()>]>,
    hasher: RandomState,
    undo_log: UndoLog,
}

pub fn build_router(data_dir: &Path) -> Result<Router> {
    let undo_log = UndoLog { object_root: data_dir.join("s3"), directory: data_dir.join("s3-undo") };
    fs::create_dir_all(undo_log.object_root.join(BUCKET))?;
    undo_log.roll_back_all()?;
    let file_system = s3s_fs::FileSystem::new(&undo_log.object_root).map_err(|error| anyhow!("{error:?}"))?;
    let mut builder = S3ServiceBuilder::new(file_system);
    builder.set_auth(SimpleAuth::from_single(ACCESS_KEY, ACCESS_KEY));
    let key_locks = (0..LOCK_COUNT).map(|_| RwLock::default()).collect();
    let emulator = Arc::new(Emulator { service: builder.build(), key_locks, hasher: RandomState::new(), undo_log });
    Ok(Router::new().fallback(async move |request: Request| {
        // The body is read first, because an early rejection would break the pipe of a client that is still sending.
        let (head, body) = request.into_parts();
        let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else {
            return StatusCode::BAD_REQUEST.into_response();
        };
        // Spawned, so a client that disconnects cannot interrupt a write.
        match tokio::spawn(emulator.handle_request(Request::from_parts(head, Body::from(body)))).await {
            Ok(Ok(response)) => response,
            _ => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
        }
    }))
}

impl Emulator {
    async fn handle_request(self: Arc<Self>, request: Request) -> Result<Response> {
        let path = percent_decode_str(request.uri().path().trim_start_matches('/')).decode_utf8_lossy().into_owned();
        let lock_index = self.hasher.hash_one(&path) as usize % LOCK_COUNT;
        if request.method().is_safe() {
            let _reading = self.key_locks[lock_index].read().await;
            return self.forward_request(request).await;
        }
        let _writing = self.key_locks[lock_index].write().await;
        if request.method() != Method::PUT || !self.undo_log.begin_write(lock_index, &path)? {
            return self.forward_request(request).await;
        }
        let response = self.forward_request(request).await;
        match &response {
            Ok(response) if response.status().is_success() => self.undo_log.commit_write(lock_index)?,
            _ => self.undo_log.roll_back(&self.undo_log.get_record_path(lock_index))?,
        }
        response
    }

    async fn forward_request(&self, request: Request) -> Result<Response> {
        let response = self.service.call(request.map(s3s::Body::http_body_unsync)).await;
        Ok(response.map_err(|error| anyhow!("{error:?}"))?.map(Body::new))
    }
}

/// The emulator writes an object and then its metadata. This log has a record for each new object until both exist,
/// so the next start deletes an object whose write was interrupted. No client has seen such an object.
struct UndoLog {
    object_root: PathBuf,
    directory: PathBuf,
}

impl UndoLog {
    fn get_record_path(&self, lock_index: usize) -> PathBuf {
        self.directory.join(lock_index.to_string())
    }

    /// Returns false, and records nothing, unless `object_path` names a new file under the root.
    fn begin_write(&self, lock_index: usize, object_path: &str) -> io::Result<bool> {
        let is_under_root = Path::new(object_path).components().all(|part| matches!(part, Component::Normal(_)));
        if !is_under_root || self.object_root.join(object_path).exists() {
            return Ok(false);
        }
        // The line ending shows that the record is complete.
        fs::write(self.get_record_path(lock_index), format!("{object_path}\n")).map(|()| true)
    }

    fn commit_write(&self, lock_index: usize) -> io::Result<()> {
        fs::remove_file(self.get_record_path(lock_index))
    }

    fn roll_back(&self, record_path: &Path) -> io::Result<()> {
        let record = fs::read_to_string(record_path)?;
        let object = record.strip_suffix('\n').map(|path| self.object_root.join(path));
        object.filter(|object| object.is_file()).map_or(Ok(()), fs::remove_file)?;
        fs::remove_file(record_path)
    }

    fn roll_back_all(&self) -> io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        fs::read_dir(&self.directory)?.try_for_each(|record| self.roll_back(&record?.path()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restart_deletes_only_the_objects_of_interrupted_writes() {
        let data_dir = tempfile::tempdir().unwrap();
        let log = UndoLog { object_root: data_dir.path().to_owned(), directory: data_dir.path().join("undo") };
        log.roll_back_all().unwrap();
        for (lock_index, name) in ["committed", "interrupted"].into_iter().enumerate() {
            assert!(log.begin_write(lock_index, name).unwrap());
            fs::write(log.object_root.join(name), "content").unwrap();
        }
        log.commit_write(0).unwrap();
        assert!(log.begin_write(2, "never-written").unwrap());
        assert!(!log.begin_write(3, "committed").unwrap() && !log.begin_write(3, "../outside").unwrap());
        log.roll_back_all().unwrap();
        assert_eq!(["committed", "interrupted"].map(|name| log.object_root.join(name).exists()), [true, false]);
        assert_eq!(fs::read_dir(&log.directory).unwrap().count(), 0);
    }
}
