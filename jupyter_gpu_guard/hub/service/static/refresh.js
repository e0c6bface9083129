// Keeps the figures current, and searches while the user types.

const REFRESH_MS = 5000;

const search = document.getElementById('search');
let pending = new AbortController();

async function refresh() {
  pending.abort();
  const { signal } = (pending = new AbortController());
  const figures = document.getElementById('figures');
  try {
    const response = await fetch(location.href, {
      headers: { 'X-XSRFToken': figures.dataset.xsrf },
      redirect: 'manual',
      signal
    });
    if (response.type === 'opaqueredirect') {
      // The login has lapsed, and only a navigation can renew it.
      location.assign(location.pathname + location.search);
      return;
    }
    const page = new DOMParser().parseFromString(await response.text(), 'text/html');
    const current = page.getElementById('figures');
    if (current) {
      figures.replaceWith(current);
    }
    document.getElementById('outdated').hidden = current !== null;
  } catch {
    document.getElementById('outdated').hidden = signal.aborted;
  }
}

search.form.addEventListener('submit', event => event.preventDefault());
search.addEventListener('input', () => {
  const url = new URL(location.href);
  url.searchParams.set('q', search.value);
  history.replaceState(null, '', url);
  void refresh();
});

setInterval(() => {
  // Replacing the figures would take the focus from someone using the keyboard.
  const inUse = document.querySelector('#figures :focus-visible');
  if (!document.hidden && !inUse) {
    void refresh();
  }
}, REFRESH_MS);
