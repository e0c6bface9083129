import os

from jupyterlab.galata import configure_jupyter_server

c = get_config()  # noqa: F821
configure_jupyter_server(c)

# Galata turns these off, but the page must work with them as users have them.
c.IdentityProvider.token = os.environ["JUPYTER_TOKEN"]
c.ServerApp.disable_check_xsrf = False

load_subconfig(os.environ["JUPYTER_CONFIG_PATH"] + "/jupyter_server_config.py")  # noqa: F821
c.ServerApp.ip = "127.0.0.1"
c.ServerApp.allow_root = True
c.LanguageServerManager.autodetect = False
c.JupyterNotebookApp.expose_app_in_browser = True
c.LabApp.extension_manager = "readonly"
c.LabApp.workspaces_dir = f"{os.environ['JUPYTER_CONFIG_DIR']}/workspaces"
c.LabApp.news_url = None
c.LabApp.check_for_updates_class = "jupyterlab.NeverCheckForUpdate"
