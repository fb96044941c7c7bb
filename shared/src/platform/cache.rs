use std::{collections::HashMap, hash::Hash, sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::Clock;
use crate::model::Time;

/// Unauthenticated callers control some keys, so the cache is cleared when it reaches this size.
const CAPACITY: usize = 10_000;

type Slot<V> = Arc<tokio::sync::Mutex<Option<(Time, V)>>>;

/// A read-through cache whose entries expire by the injected clock. Concurrent misses of one key share one load.
pub struct Cache<K, V> {
    clock: Clock,
    slots: Mutex<HashMap<K, Slot<V>>>,
}

impl<K: Hash + Eq + Clone, V: Clone> Cache<K, V> {
    pub fn new(clock: &Clock) -> Self {
        Self { clock: clock.clone(), slots: Mutex::default() }
    }

    pub async fn get<E, F>(&self, key: &K, max_age: Duration, load: impl FnOnce() -> F) -> Result<V, E>
    where
        F: Future<Output = Result<V, E>>,
    {
        self.get_newer(key, self.clock.now() - max_age, load).await
    }

    /// Returns the cached value if its load began after `loaded_after`, and otherwise calls `load`.
    pub async fn get_newer<E, F>(&self, key: &K, loaded_after: Time, load: impl FnOnce() -> F) -> Result<V, E>
    where
        F: Future<Output = Result<V, E>>,
    {
        let slot = {
            let mut slots = self.slots.lock();
            if slots.len() >= CAPACITY {
                slots.clear();
            }
            slots.entry(key.clone()).or_default().clone()
        };
        let mut slot = slot.lock().await;
        let now = self.clock.now();
        match &*slot {
            Some((loaded_at, value)) if *loaded_at > loaded_after => Ok(value.clone()),
            _ => Ok(slot.insert((now, load().await?)).1.clone()),
        }
    }

    /// Returns when the cached value's load began, or `None` if there is none or a load is in progress.
    pub fn get_load_time(&self, key: &K) -> Option<Time> {
        let slot = self.slots.lock().get(key)?.clone();
        slot.try_lock().ok()?.as_ref().map(|(loaded_at, _)| *loaded_at)
    }

    pub fn invalidate(&self, key: &K) {
        self.slots.lock().remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Looks up `key` with a load that yields once, and then returns `loaded`.
    async fn lookup(cache: &Cache<usize, u8>, key: usize, loaded: Result<u8, ()>) -> Result<u8, ()> {
        let load = async || {
            tokio::task::yield_now().await;
            loaded
        };
        cache.get(&key, Duration::from_hours(1), load).await
    }

    #[tokio::test]
    async fn a_value_is_cached_until_it_expires_or_is_removed() {
        let cache = Cache::new(&Clock::default());
        assert_eq!(lookup(&cache, 0, Ok(1)).await, Ok(1));
        assert_eq!(lookup(&cache, 0, Ok(2)).await, Ok(1));
        assert_eq!(cache.get(&0, Duration::ZERO, async || Ok::<_, ()>(3)).await, Ok(3));
        cache.invalidate(&0);
        assert_eq!(lookup(&cache, 0, Ok(4)).await, Ok(4));
    }

    #[tokio::test]
    async fn concurrent_misses_share_a_successful_load_but_not_an_error() {
        let cache = Cache::new(&Clock::default());
        let results = futures::future::join_all([Err(()), Ok(1), Ok(2)].map(|loaded| lookup(&cache, 0, loaded))).await;
        assert_eq!(results, [Err(()), Ok(1), Ok(1)]);
    }

    #[tokio::test]
    async fn the_entry_count_is_bounded() {
        let cache = Cache::new(&Clock::default());
        for key in 0..=CAPACITY {
            assert_eq!(lookup(&cache, key, Ok(1)).await, Ok(1));
        }
        assert!(cache.slots.lock().len() <= CAPACITY);
    }
}
